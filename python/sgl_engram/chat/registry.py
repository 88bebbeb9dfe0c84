"""Which template a model has."""

from sgl_engram.chat.conversation import ChatError
from sgl_engram.chat.deepseek_v41.template import DeepseekV41Template
from sgl_engram.chat.template import ChatTemplate, Vocabulary
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs


def load_template(args: ServerArgs, config: ModelConfig, vocabulary: Vocabulary) -> ChatTemplate:
    """Raises `ChatError` if the model has none."""
    if "DeepseekV41ForCausalLM" in config.architectures:
        return DeepseekV41Template(vocabulary, config.image_token_id, args.developer_role)
    raise ChatError(f"{', '.join(config.architectures)} has no chat template.")
