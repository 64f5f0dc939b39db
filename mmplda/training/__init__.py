"""The runner, its loops and its hooks. Importing this package registers them."""

import mmplda.engine.optim.schedule
import mmplda.engine.optim.wrapper
import mmplda.training.rounds.loop
from mmplda.training import runner
from mmplda.training.hooks import (
    checkpoint,
    collapse,
    monitoring,
    results,
    target_statistics,
    teacher_scoring,
)
