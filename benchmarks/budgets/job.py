"""A training job with its own timers, in four frameworks. It knows nothing of tailcause."""

import argparse
import collections
import contextlib
import io
import json
import os
import time

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--loop", default="plain", choices=["plain", "trainer", "lightning", "jax"])
parser.add_argument("--device", default="cpu")
NUMBERS = """seed epoch width num_workers persistent_workers pin_memory non_blocking drop_last
compiled pixels fetch_us worker_start_ms eval_every save_every sleep_ms host_ms between_ms
report_every warmup tensor_scale steps eval_batches read_every"""
for option in NUMBERS.split():
    parser.add_argument(f"--{option}", type=int, default=0)
parser.set_defaults(steps=300, eval_batches=40, read_every=1)
args = parser.parse_args()
BATCH, FEATURES, ON_GPU = 32, 256, args.device == "cuda"
WIDTH = args.width or (4096 if ON_GPU else 768)
times, marks = collections.Counter(), {}


@contextlib.contextmanager
def timer(part):
    if ON_GPU and part != "input_pipeline":
        torch.cuda.synchronize()
    start = time.perf_counter()
    yield
    if ON_GPU and part != "input_pipeline":
        torch.cuda.synchronize()
    times[part] += time.perf_counter() - start


def age_s():
    with open("/proc/self/stat") as stat:
        started_s = int(stat.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_s


def end_step():
    marks.setdefault("startup", age_s())


def tokenize(ms):
    for _ in range(ms * 110):
        " ".join(
            sorted(["the", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog"] * 8)
        )


class Images:
    def __init__(self, count, is_plain=False):
        self.count, self.is_plain, self.jpeg = count, is_plain, io.BytesIO()
        self.row = np.random.default_rng(args.seed).standard_normal(FEATURES, np.float32)
        if args.pixels:
            shape = args.pixels, args.pixels, 3
            noise = np.random.default_rng(args.seed).integers(255, size=shape, dtype=np.uint8)
            Image.fromarray(noise).save(self.jpeg, "jpeg")

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.is_plain:
            return {"x": self.row}
        if args.fetch_us:
            time.sleep(args.fetch_us / 1e6)  # as from an object store
        if args.pixels:
            image = Image.open(io.BytesIO(self.jpeg.getvalue())).convert("L").resize((16, 16))
            return {"x": np.asarray(image, np.float32).ravel() / 255}
        return {"x": self.row}

    def __getitems__(self, indexes):
        start = time.perf_counter()
        found = [self[index] for index in indexes]
        if not self.is_plain and marks:
            times["input_pipeline"] += time.perf_counter() - start
        return found


def open_index(_):
    time.sleep(args.worker_start_ms / 1000)


def loader_options():
    workers = {"num_workers": args.num_workers, "persistent_workers": bool(args.persistent_workers)}
    return workers | {"pin_memory": bool(args.pin_memory), "drop_last": bool(args.drop_last)}


def network():
    layers = [torch.nn.Linear(FEATURES, WIDTH)]
    for _ in range(4 if ON_GPU else 2):
        layers += [torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH)]
    return torch.nn.Sequential(*layers)


def loss_of(model, x):
    return model(x.repeat(64 if ON_GPU else 2, 1)).square().mean()


def loaders():
    samples = Images((args.epoch or args.steps) * BATCH + args.compiled * 7)
    training = DataLoader(samples, BATCH, worker_init_fn=open_index, **loader_options())
    return training, DataLoader(Images(args.eval_batches * BATCH, is_plain=True), BATCH)


def plain():
    with torch.device(args.device):
        model = network()
    optimizer, (training, validation), done = (
        torch.optim.SGD(model.parameters(), 1e-3),
        loaders(),
        0,
    )

    def scaled_loss(x, scale):
        return loss_of(model, x) * (scale if torch.is_tensor(scale) else float(scale))

    if args.compiled or args.warmup:
        scaled_loss = torch.compile(scaled_loss, backend="aot_eager", dynamic=False)
    while done < args.steps:
        for batch in training:
            tokenize(args.host_ms)
            scale = min(done // 40 + 1, args.warmup) / args.warmup if args.warmup else 1
            x = batch["x"].to(args.device, non_blocking=bool(args.non_blocking))
            loss = scaled_loss(x, torch.tensor(scale) if args.tensor_scale else scale)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            end_step()
            if (done := done + 1) % args.read_every == 0:
                loss.item()
            if args.sleep_ms:
                time.sleep(args.sleep_ms / 1000)
            if args.report_every and done % args.report_every == 0:
                with timer("between_steps"):
                    tokenize(args.between_ms)
            if args.eval_every and done % args.eval_every == 0:
                with timer("evaluation"), torch.no_grad():
                    model.eval()
                    for other in validation:
                        loss_of(model, other["x"].to(args.device)).item()
                    model.train()
            if args.save_every and done % args.save_every == 0:
                with timer("checkpoint"):
                    torch.save([np.zeros(20_000_000, np.uint8), done], "model.pt")
        if args.between_ms and not args.report_every and done < args.steps:
            with timer("between_steps"):
                tokenize(args.between_ms)


def timed(part, function):
    def method(*arguments, **options):
        with timer(part):
            return function(*arguments, **options)

    return method


def trainer():
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            return {"loss": loss_of(self.network, x)}

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            end_step()

    options = transformers.TrainingArguments(
        "out",
        use_cpu=not ON_GPU,
        optim="sgd",
        max_steps=args.steps,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        eval_strategy="steps" if args.eval_every else "no",
        eval_steps=args.eval_every,
        save_strategy="steps" if args.save_every else "no",
        save_steps=args.save_every,
        prediction_loss_only=True,
        disable_tqdm=True,
        **{f"dataloader_{name}": value for name, value in loader_options().items()},
    )
    with torch.device(args.device):
        model = Model()
    data = {"train_dataset": loaders()[0].dataset, "eval_dataset": loaders()[1].dataset}
    stack = {"data_collator": torch.utils.data.default_collate}
    found = transformers.Trainer(model, options, callbacks=[Timer()], **data, **stack)
    found.evaluate = timed("evaluation", found.evaluate)
    found._save_checkpoint = timed("checkpoint", found._save_checkpoint)
    found.train()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            with torch.device(args.device):
                self.network = network()

        def training_step(self, batch):
            return loss_of(self.network, batch["x"])

        def validation_step(self, batch):
            loss_of(self.network, batch["x"]).item()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

        def on_train_batch_end(self, *_):
            end_step()

        def on_validation_start(self):
            self.evaluating = timer("evaluation")
            self.evaluating.__enter__()

        def on_validation_end(self):
            self.evaluating.__exit__(None, None, None)

    found = lightning.Trainer(
        accelerator=args.device,
        max_steps=args.steps,
        val_check_interval=args.eval_every or None,
        limit_val_batches=None if args.eval_every else 0,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    found.fit(Model(), *loaders())


def jax():
    import jax

    def loss(weights, x):
        for layer in weights:
            x = jax.numpy.tanh(x @ layer)
        return (x**2).mean()

    @jax.jit
    def update(weights, x):
        value, slopes = jax.value_and_grad(loss)(weights, x)
        return [w - 1e-3 * slope for w, slope in zip(weights, slopes, strict=True)], value

    def save(weights):
        np.savez_compressed("model.npz", *weights)

    chance, score = np.random.default_rng(args.seed), jax.jit(loss)
    weights = [chance.standard_normal((WIDTH, WIDTH), np.float32) / 30 for _ in range(2)]
    x = chance.standard_normal((128, WIDTH), np.float32)
    for done in range(1, args.steps + 1):
        weights, value = update(weights, x)
        float(value)
        end_step()
        if args.eval_every and done % args.eval_every == 0:
            with timer("evaluation"):
                sum(float(score(weights, x)) for _ in range(args.eval_batches))
        if args.save_every and done % args.save_every == 0:
            with timer("checkpoint"):
                save(weights)


if args.pixels:
    from PIL import Image
if args.loop != "jax":
    import torch
    from torch.utils.data import DataLoader

    torch.manual_seed(args.seed)
    torch.backends.cudnn.enabled = False
globals()[args.loop]()
if ON_GPU:
    torch.cuda.synchronize()
if args.num_workers or not (args.pixels or args.fetch_us):
    times.pop("input_pipeline", None)
with open("timers.json", "w") as file:
    json.dump({"parts": {**times, **marks}, "after_start_s": age_s() - marks["startup"]}, file)
