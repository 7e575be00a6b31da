"""The worker on vLLM's CPU platform. It has its own module because importing vLLM's changes PyTorch."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

from longfold.vllm import _worker


class Worker(_worker.Worker, CPUWorker):
    pass
