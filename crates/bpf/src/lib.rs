//! The few `bpf` system calls that load, configure and attach tc programs. Nothing here knows of the fast path.
//!
//! The loader is libbpf's, in the form of a [light skeleton](Skeleton), so no ELF or BTF is parsed here.

mod map;
mod program;
mod skeleton;
mod syscall;
pub mod tcx;

pub use self::{
    map::Map,
    program::Program,
    skeleton::{Loaded, Skeleton},
};
