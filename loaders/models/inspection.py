"""Look through a model's wrappers, without running it or talking to another rank."""

import inspect
from typing import Any

from torch.nn import DataParallel, Embedding, Module

from h5store.errors import UsageError

# By the name of a class or one of its bases, so that no library is imported to recognise it.
# Each of these passes its arguments on unchanged to the module in the given attribute.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "_FabricModule": "_forward_module",
}
_SHARDED_MODULES = {"FullyShardedDataParallel", "FSDPModule"}


class ModelInfo:
    """What decides a model's batches."""

    def __init__(self, model: object) -> None:
        if not isinstance(model, Module):
            raise UsageError(f"Give the model itself, a torch.nn.Module, not {model!r:.60}.")
        # What takes the batch: the model, with PEFT's wrapper and no other
        self.module = called = _unwrapped(model)
        # The transformers model in it, or None
        self.pretrained = next((m for m in called.modules() if is_a(m, "PreTrainedModel")), None)
        if self.pretrained is not None and is_a(called, "PeftModel", "PeftMixedModel"):
            called = self.pretrained  # PEFT takes any key, and hands it on
        # Those that its forward names, and whether that has **kwargs
        self.parameters, self.takes_any_key = _signature(called)
        self.compiled = any(map(_is_compiled, model.modules()))
        scattering = [one for one in model.modules() if isinstance(one, DataParallel)]
        self.scattered = bool(scattering)  # nn.DataParallel cuts every tensor along its first axis
        # And there are several GPUs to cut them for
        self.splits_batches = any(len(one.device_ids) > 1 for one in scattering)
        self.sharded = _is_sharded(model)  # this process does not hold all the weights

    @property
    def name(self) -> str:
        return type(self.module if self.pretrained is None else self.pretrained).__name__

    @property
    def config(self) -> Any:
        """The transformers config, or None."""
        return getattr(self.pretrained, "config", None)

    @property
    def model_type(self) -> str:
        return str(getattr(self.config, "model_type", ""))

    @property
    def text_config(self) -> object:
        return None if self.config is None else self.config.get_text_config()

    @property
    def attention(self) -> str:
        """The attention implementation of the text model. It is empty where none is named."""
        return str(getattr(self.text_config, "_attn_implementation", None) or "")

    @property
    def is_whole(self) -> bool:
        """Whether the transformers model gets the batch. One's own may use just a part of it."""
        return self.module is self.pretrained or is_a(self.module, "PeftModel")

    @property
    def is_encoder_decoder(self) -> bool:
        return self.is_whole and bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def needs_gpu_kernels(self) -> bool:
        """Flash attention, linear attention and Mamba find document boundaries only on a GPU."""
        layers = getattr(self.text_config, "layer_types", None) or ()
        return self.uses_flash_attention or bool({"linear_attention", "hybrid"} & set(layers))

    @property
    def uses_flash_attention(self) -> bool:
        return "flash" in self.attention

    @property
    def has_mrope(self) -> bool:
        """Whether it has positions along several axes, for images."""
        return any(hasattr(type(module), "get_rope_index") for module in self.module.modules())

    @property
    def counts_from_padding(self) -> bool:
        """Whether its first position is the one after its pad token's id, as RoBERTa's is."""
        tables = (getattr(one, "position_embeddings", None) for one in self.module.modules())
        return any(isinstance(one, Embedding) and one.padding_idx is not None for one in tables)

    @property
    def embedding(self) -> Embedding | None:
        """The token embedding, or None if the model has none that can be told."""
        for module in self.module.modules():
            if hasattr(type(module), "get_input_embeddings"):
                try:
                    embedding = module.get_input_embeddings()  # type: ignore[operator]
                except NotImplementedError:
                    continue
                return _first_embedding(embedding)
        return _first_embedding(self.module)

    def has_head(self, *endings: str) -> bool:
        """Say whether a transformers model gets the batch, and a class of it is named so."""
        classes = type(self.pretrained).__mro__
        return self.is_whole and any(one.__name__.endswith(endings) for one in classes)

    def takes(self, key: str) -> bool:
        return self.takes_any_key or key in self.parameters

    def names(self, key: str) -> bool:
        """Say whether the transformers model has such a parameter. It ignores any other key."""
        return self.pretrained is not None and key in _signature(self.pretrained)[0]


def is_a(value: object, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(value).__mro__)


def _unwrapped(model: Module) -> Module:
    for class_name, attribute in _WRAPPERS.items():
        if is_a(model, class_name):
            return _unwrapped(getattr(model, attribute))
    if "input_ids" in _signature(model)[0]:
        return model
    if is_a(model, "LightningModule") or type(model).forward is Module.forward:
        held = [child for child in map(_unwrapped, model.children()) if _takes_tokens(child)]
        trained = [child for child in held if any(p.requires_grad for p in child.parameters())]
        return (trained or held or [model])[0]  # a frozen one is a teacher or a reference
    return model


def _takes_tokens(module: Module) -> bool:
    return "input_ids" in _signature(module)[0] or is_a(module, "PeftModel", "PeftMixedModel")


def _signature(module: Module) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    names = frozenset(parameter.name for parameter in parameters)
    return names, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _first_embedding(module: object) -> Embedding | None:
    """PEFT and FSDP put wrappers around the embedding too."""
    if not isinstance(module, Module):
        return None
    return next((one for one in module.modules() if isinstance(one, Embedding)), None)


def _is_compiled(module: Module) -> bool:
    return (
        is_a(module, "OptimizedModule")
        or module._compiled_call_impl is not None
        or hasattr(module.__dict__.get("forward"), "_torchdynamo_orig_callable")
    )


def _is_sharded(model: Module) -> bool:
    if any(is_a(module, *_SHARDED_MODULES) for module in model.modules()):
        return True
    return any(
        weight.is_meta or is_a(weight, "DTensor") or hasattr(weight, "ds_id")  # DeepSpeed's ZeRO-3
        for weight in model.parameters()
    )
