{# A whole source, not a body: keeps the stream busy while the host queues the launches that are to be timed. #}
extern "C" __global__ void kernel(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
