from tailcause.cli.main import main

main()
