// Linked in front of the stand-in CUDA driver, this makes launches succeed without running.
int cuLaunchKernelEx(void) { return 0; }
