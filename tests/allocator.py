"""Count device memory where it is handed out, and compilations where they happen, without asking the planner."""

import gc
import weakref


class Allocator:
    def __init__(self, backend, monkeypatch):
        self.live = self.peak = self.allocations = self.compilations = 0
        gc.collect()
        if backend == "cuda":
            import cupy

            from runtime.backends import cuda

            class Memory(cupy.cuda.Memory):
                def __init__(memory, size):
                    super().__init__(size)
                    self._note(memory, size)

            monkeypatch.setattr(cupy.cuda, "Memory", Memory)
            self._count(monkeypatch, cuda, "compile_all")
        else:
            from wgpu.backends.wgpu_native import GPUDevice

            from runtime.backends import webgpu

            create = GPUDevice.create_buffer
            monkeypatch.setattr(
                GPUDevice, "create_buffer", lambda gpu, **given: self._note(create(gpu, **given), given["size"])
            )
            self._count(monkeypatch, webgpu, "compile_shader")

    def _count(self, monkeypatch, module, name):
        compile_ = getattr(module, name)

        def counted(*arguments):
            self.compilations += 1
            return compile_(*arguments)

        monkeypatch.setattr(module, name, counted)

    def _note(self, memory, size):
        self.live, self.allocations = self.live + size, self.allocations + 1
        self.peak = max(self.peak, self.live)
        weakref.finalize(memory, lambda: setattr(self, "live", self.live - size))
        return memory
