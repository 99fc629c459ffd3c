PYTHON ?= python3
BIN := .venv/bin
C_SOURCES := $(shell find src -name '*.c' -o -name '*.h')

.PHONY: demo test test-slow lint lab kernels wheel check-wheel check-sources offline-lab-gpu benchmark-probes
.PHONY: wheel-arm64 kernels-arm64 image daemonset check-unit check-chart cuda-python corpus score cost

demo: .venv/installed system
	$(BIN)/tailcause demo

test: .venv/for-tests system
	$(BIN)/pytest -m "not slow and not live" --numprocesses 2 --dist loadfile
	$(BIN)/pytest -m "not slow and live"

SLOW ?= slow
test-slow: .venv/for-tests system
	$(BIN)/pytest -m "slow and $(SLOW)"

lint: .venv/for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/for-tests system
	$(BIN)/tailcause lab run

CORPUS ?= corpus
corpus: .venv/for-tests system
	$(BIN)/python benchmarks/corpus/record.py $(CORPUS) $(if $(CASES),--cases $(CASES))

score: .venv/for-tests
	$(BIN)/python benchmarks/corpus/score.py $(CORPUS) --misses $(if $(CASES),--cases $(CASES))

kernels: .venv/for-releases system
	$(BIN)/python tests/kernels/boot.py $(KERNELS)

wheel: .venv/for-releases
	rm -f dist/*.whl dist/*.tar.gz
	$(BIN)/python -m build --outdir dist

wheel-arm64: .venv/for-releases
	rm -rf dist/arm64
	TAILCAUSE_MACHINE=aarch64 $(BIN)/python -m build --outdir dist/arm64

kernels-arm64: wheel-arm64 system
	$(BIN)/python tests/kernels/boot.py --arm64 dist/arm64/*.whl $(or $(KERNELS),6.12)

check-wheel: wheel system
	scripts/check-wheel dist/*.whl

image: system
	scripts/build-image dist/image.tar

check-unit: wheel system
	$(BIN)/python tests/kernels/boot_deployed.py dist/*.whl

check-chart: wheel image | .venv/kubernetes
	$(BIN)/python tests/kernels/boot_deployed.py dist/*.whl --chart dist/image.tar .venv/kubernetes/bin

daemonset: | .venv/kubernetes
	scripts/render-daemonset .venv/kubernetes/bin/helm >deploy/kubernetes/daemonset.yaml

PYTHONS ?= python3.10 python3.13
check-sources: wheel
	scripts/check-sources dist/*.tar.gz $(PYTHONS)

offline-lab-gpu: wheel
	scripts/pack-lab-gpu $(BIN)/python dist/*.whl dist/lab-gpu $(GPU_PYTHON)

# PyTorch's CUDA build for the simulated GPU. The imports leave compiled files for the tests.
cuda-python: .venv/installed
	$(BIN)/tailcause lab stand-in -- python -c 'import accelerate, torch._dynamo'

cost: .venv/for-tests system
	$(BIN)/python benchmarks/agent.py 2

benchmark-probes: .venv/installed system
	$(BIN)/python benchmarks/probes.py

.PHONY: system
system:
	@scripts/system-packages $(MAKECMDGOALS)

.venv/installed: pyproject.toml hatch_build.py $(C_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# NVIDIA's wheels go in a folder of their own, where they cannot replace PyTorch's.
.venv/for-tests: .venv/installed tests/requirements.txt tests/nvidia-requirements.txt
	$(BIN)/pip install --quiet --requirement tests/requirements.txt
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/nvidia \
		--requirement tests/nvidia-requirements.txt
	touch $@

.venv/for-releases: .venv/installed
	$(BIN)/pip install --quiet build packaging
	touch $@

.venv/kubernetes: | .venv/installed
	micromamba create -qy -p $(CURDIR)/$@ -c conda-forge kubernetes-helm kubernetes-server etcd
