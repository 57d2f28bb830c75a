"""The `mica` paper's hardware table (its Table 7, and its A100 throughputs), beside this machine's figures."""

from bt_bench.case import Record, Report, Row
from bt_runtime.model import ModelInfo

BATCH_SIZES = [1, 8, 16, 32]
TITLE = (
    "The mica paper's hardware table, at batch 16. THE HARDWARE DIFFERS: its CPU is not this one, and its GPU an A100"
)
_BATCH = 16
_A100_IMAGES_PER_SECOND = (16.5, 117.9, 220.1, 295.4)


def paper_table(report: Report, name: str, info: ModelInfo) -> list[Record]:
    """Costs are those of the model `name`, and times those of the fastest row."""
    cost = next(one for one in report.tables["Models, for a slice"] if one["model"] == name)
    trainable, statistics = (info.provenance.get(key, 0) for key in ("parameters", "statistics"))
    cpu, gpu = (_fastest(report, _BATCH, on_gpu) for on_gpu in (False, True))

    def latency(row: Row | None) -> str | None:
        if row is None:
            return None
        return f"{row.image_p50_ms:.2f} ms (median); {row.image_min_ms:.2f} ms (minimum), {row.precision} {row.backend}"

    def throughput(row: Row | None) -> str | None:
        return f"{row.images_per_second} images/s" if row else None

    def at_batch(key: str) -> str:
        return f"{cost[key] * _BATCH * 1e6 / 2**20:,.1f} MiB in {info.precision}"

    lines = [
        ("Total parameters", "107,076 (106,052 trainable)", f"{trainable + statistics:,} ({trainable:,} trainable)"),
        ("FLOPs an image", "879.4 million", f"{cost['MFLOPs']} million, with enhancement and head"),
        ("Weight memory (FP16)", "0.20 MB", f"{(trainable + statistics) * 2 / 2**20:.2f} MiB"),
        ("CPU latency an image", "42.2 ms (median); 41.5 ms (minimum)", latency(cpu)),
        ("CPU throughput", "23.7 images/s", throughput(cpu)),
        ("GPU latency an image", "4.54 ms (median); 4.38 ms (minimum)", latency(gpu)),
        ("GPU throughput", "220.12 images/s", throughput(gpu)),
        ("Largest activation tensor", "128.0 MB", at_batch("largest activation MB")),
        ("Sum of all activations", "2,320.2 MB", at_batch("all activations MB")),
        ("Process peak resident memory", "1.36 GB", cpu and f"{(cpu.peak_memory_mb or 0) / 1000:.2f} GB"),
        ("Peak GPU memory", "4,932.6 MB", gpu and gpu.gpu_memory_mb and f"{gpu.gpu_memory_mb} MB"),
    ]
    for size, theirs in zip(BATCH_SIZES, _A100_IMAGES_PER_SECOND, strict=True):
        lines.append(
            (f"GPU throughput at batch {size}", f"{theirs} images/s", throughput(_fastest(report, size, True)))
        )
    return [
        {"metric": metric, "the paper": theirs, "this machine": ours or "not measured here"}
        for metric, theirs, ours in lines
    ]


def _fastest(report: Report, batch_size: int, on_gpu: bool) -> Row | None:
    rows = (r for r in report.rows if (r.work, r.batch_size) == ("model", batch_size) and r.engine and not r.peer)
    return max(
        (r for r in rows if (" on CPU" not in (r.engine or "")) == on_gpu),
        key=lambda r: r.images_per_second or 0,
        default=None,
    )
