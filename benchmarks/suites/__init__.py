from benchmarks.suites import (
    checkpoints,
    core,
    crowd,
    growth,
    migrate,
    million,
    payload,
    retention,
    sizing,
)

SUITES = {
    "core": core.peers,
    "workers": core.workers,
    "codec": core.codec,
    "replay": core.replay,
    "plain": checkpoints.plain,
    "saver": checkpoints.saver,
    "turns": checkpoints.turns,
    "gc": retention.gc,
    "million": million.million,
    "export": million.export,
    "migrate": migrate.migrate,
    "growth": growth.growth,
    "crowd": crowd.crowd,
    "memory": crowd.memory,
    "payload": payload.payload,
    "sizing": sizing.sizing,
    "pages": sizing.pages,
}
NEED_CHAT = {"saver", "turns", "growth", "crowd", "memory", "pages"}
