//! Reads which ports the kernel serves.
