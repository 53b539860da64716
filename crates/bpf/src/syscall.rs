//! The `bpf` system call. Its commands and their arguments are those of `linux/bpf.h`.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

#[derive(Clone, Copy)]
pub enum Command {
    MapCreate = 0,
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    ProgramLoad = 5,
    ProgramAttach = 8,
    ProgramDetach = 9,
    ProgramRun = 10,
    ProgramById = 13,
    ObjectInfo = 15,
    ProgramQuery = 16,
}

/// The kernel takes the fields that `arguments` lacks for zero.
///
/// # Safety
///
/// `arguments` must be the start of the command's member of `union bpf_attr`, with no padding, and every address in it
/// must be valid for what the command does with it.
pub unsafe fn call<T>(command: Command, arguments: &mut T) -> io::Result<i32> {
    // SAFETY: the pointer and the size describe `arguments`, and the caller vouches for its contents.
    let status = unsafe {
        libc::syscall(libc::SYS_bpf, command as i32, std::ptr::from_mut(arguments), size_of::<T>())
    };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status as i32) }
}

/// # Safety
///
/// As for [`call`], and the command must return a new file descriptor.
pub unsafe fn open<T>(command: Command, arguments: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for both.
    unsafe { call(command, arguments).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn number(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// The address of memory that the kernel reads.
pub fn input<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// The address of memory that the kernel writes.
pub fn output<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).expose_provenance() as u64
}

/// Reads the start of a `struct bpf_prog_info` or `struct bpf_map_info`, as words.
pub fn info<const WORDS: usize>(object: &OwnedFd) -> io::Result<[u32; WORDS]> {
    #[repr(C)]
    struct Arguments {
        fd: u32,
        size: u32,
        info: u64,
    }
    let mut words = [0; WORDS];
    let mut arguments = Arguments { fd: number(object), size: 4 * WORDS as u32, info: output(&mut words) };
    // SAFETY: the kernel writes at most `size` bytes, and follows no address among them because all are zero.
    unsafe { call(Command::ObjectInfo, &mut arguments) }?;
    Ok(words)
}
