//! A BPF program in the kernel. It stays there for as long as it is open or attached.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use zerocopy::IntoBytes;

use crate::syscall::{self, Command};

pub struct Program {
    fd: OwnedFd,
    pub id: u32,
    /// The first 15 bytes of its function's name.
    pub name: String,
}

impl Program {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        let [_kind, id, .., a, b, c, d] = syscall::info::<20>(&fd)?;
        let name = [a, b, c, d];
        let name = CStr::from_bytes_until_nul(name.as_bytes()).map_err(io::Error::other)?;
        Ok(Self { fd, id, name: name.to_string_lossy().into_owned() })
    }

    pub fn by_id(id: u32) -> io::Result<Self> {
        // SAFETY: the arguments hold no address.
        Self::new(unsafe { syscall::open(Command::ProgramById, &mut [id]) }?)
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
