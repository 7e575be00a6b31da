"""Find a model, turn text into its tokens, and load its weights last of all."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longfold.cli.output import CommandError, progress, stderr

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Stands for the user's message while the chat template is rendered.
_MESSAGE = "\0"


class ModelUnavailableError(CommandError):
    """The model cannot be had, or the packages that run it."""


class Checkpoint:
    """A model by its name. Opening it reads its configuration and tokenizer, not its weights."""

    def __init__(self, name: str, *, may_be_hybrid: bool = False) -> None:
        for package in ("torch", "transformers"):
            if find_spec(package) is None:
                raise ModelUnavailableError(f"running a model needs {package}: pip install 'longfold[transformers]'")
        self.name = name
        with progress(f"Opening {name}"):
            self._hub_problem = None if Path(name).is_dir() else _hub_problem(name)

            import transformers

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            with self._fetching() as options:
                self.config = transformers.AutoConfig.from_pretrained(name, **options)
            if not may_be_hybrid and any(transformers.DynamicCache(config=self.config).is_linear):
                raise CommandError(f"{name} has linear-attention layers, which only `longfold ask` serves")
            self.config = self.config.get_text_config()
            with self._fetching() as options:
                self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
        if not self._encode("a"):  # Without its files, Transformers makes a tokenizer that has no vocabulary.
            raise ModelUnavailableError(f"cannot load {name}: it has no tokenizer files")
        self.context_length: int = self.config.max_position_embeddings

    def load(self, dtype: str) -> "PreTrainedModel":
        import transformers

        if stderr.is_terminal:  # Its bars know the sizes of the downloads.
            transformers.logging.enable_progress_bar()
        with self._fetching() as options:
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, config=self.config, dtype=dtype, output_loading_info=True, **options
            )
        model: PreTrainedModel = loaded[0]
        if missing := loaded[1]["missing_keys"]:  # Transformers fills them with random numbers.
            raise ModelUnavailableError(f"cannot load {self.name}: it has no weights for {min(missing)}")
        return model

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`. Of a text far longer than the context, only a start that is still too long."""
        size = 8 * self.context_length
        while True:
            token_ids = self._encode(text[:size])
            if size >= len(text) or len(token_ids) > 2 * self.context_length:
                return token_ids
            size *= 2

    def start_of_text(self) -> list[int]:
        """The beginning-of-text token, for models that expect one."""
        first = self.tokenizer("a").input_ids[:1]
        return first if first == [self.tokenizer.bos_token_id] and first != self._encode("a") else []

    def frame_question(self, question: str) -> tuple[list[int], list[int]]:
        """The tokens that go before and after a document, to ask about it."""
        if not self.tokenizer.chat_template:
            return self.start_of_text(), self._encode(f"\n\nQuestion: {question}\nAnswer:")
        chat = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": _MESSAGE}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        before, after = (self.tokenizer.encode(part, add_special_tokens=False) for part in chat.split(_MESSAGE, 1))
        return before, self._encode(f"\n\nAnswer from the text above. {question}") + after

    def _encode(self, text: str) -> list[int]:
        """A text that spells a special token, such as the end of a turn, stays text."""
        token_ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return token_ids

    @contextmanager
    def _fetching(self) -> Iterator[dict[str, Any]]:
        """Yield the options of `from_pretrained`, and report its failure in one line."""
        try:
            yield {"local_files_only": self._hub_problem is not None, "trust_remote_code": False}
        except MemoryError:
            raise
        except Exception as error:  # The hub client, safetensors and the tokenizers share no narrower type.
            first_line = str(error).strip().partition("\n")[0]
            reason = self._hub_problem if self._hub_problem and isinstance(error, OSError) else first_line
            raise ModelUnavailableError(f"cannot load {self.name}: {reason}") from error


def _hub_problem(name: str) -> str | None:
    """Why the hub cannot supply `name`, if so. This asks once, where a download would retry for minutes."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HFValidationError:
        return "there is no such folder, and it is not a model's name"
    except errors.OfflineModeIsEnabled:
        return "it is not on this machine, and HF_HUB_OFFLINE is set"
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            return "there is no such folder, and the model hub has no such model or does not grant access to it"
        return f"it is not on this machine, and the model hub answered with status {error.response.status_code}"
    except Exception as error:  # The hub client's releases use different HTTP libraries.
        return f"it is not on this machine, and the model hub cannot be reached ({type(error).__name__})"
    return None
