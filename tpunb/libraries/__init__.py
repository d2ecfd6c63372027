"""Ray Train, Tune, Serve and Data, by shape. Import these in a `%%tpu_driver` cell.

`batches` is for the slice's own cells.
"""

from tpunb.libraries.data import batches, feed
from tpunb.libraries.serving import delete, deploy
from tpunb.libraries.train import scaling_config, tune_config

__all__ = ["batches", "delete", "deploy", "feed", "scaling_config", "tune_config"]
