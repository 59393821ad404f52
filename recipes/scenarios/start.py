"""What a pretrained model brings to a run: how it takes images and, if a run made it, its classes."""

from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.images.preprocessing import Preprocessing, preprocessing_of
from pydantic import BaseModel, ValidationError

from growkit.sources.opening import open_source

# The key of this in the notes of a run's model.
NOTE = "run"


class Start(BaseModel):
    """config.json keeps it, so that a run can be scored again once that model is gone."""

    classes: list[str] = []
    preprocessing: Preprocessing | None = None


def start_of(config: Config) -> Start:
    if not config.is_pretrained:
        return Start()
    source = open_source(config.model)
    if NOTE not in source.stored_notes:
        return Start(preprocessing=preprocessing_of(source.model, source.path.parent))
    try:
        return Start.model_validate(source.stored_notes[NOTE])
    except ValidationError as error:
        raise ConfigError(f"the classes or the preprocessing in {config.model} are damaged") from error
