"""The setting that the methods with an added loss share."""

from growkit.recipes.config.shared import Config, setting


class StrengthSettings(Config):
    strength: float = setting(1.0, "EWC, LwF and PRE-DFKD: the weight of the added loss.")
