"""The sequence table, the scheduler, the decoding loop, and the threads that share it. Private."""
