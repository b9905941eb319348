"""Settings: the YAML file, read as people write it, as frozen and checked models."""

from gateway.config.document import ConfigError
from gateway.config.load import load_config
from gateway.config.models import Config

__all__ = ["Config", "ConfigError", "load_config"]
