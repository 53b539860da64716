//! Calls over the agent's Unix socket. A connection carries one request and one response. Each is a JSON value that
//! ends when its sender shuts down writing. A request may pass one file descriptor.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::{Serialize, de::DeserializeOwned};
use socket2::{Domain, SockAddr, Socket, Type};

pub const MAX_REQUEST_BYTES: u64 = 16 << 20;
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub fn path(run_dir: &Path) -> PathBuf {
    run_dir.join("agent.sock")
}

/// Whether an error from [`call`] means that no agent is running, or that the agent exited before it responded.
pub fn is_down(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof)
}

pub fn call<R: DeserializeOwned>(
    path: &Path,
    request: &impl Serialize,
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<R> {
    let mut stream = with_short_path(path, |path| UnixStream::connect(path))?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    let bytes = serde_json::to_vec(request)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let sent = rustix::net::sendmsg(&stream, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
    stream.write_all(&bytes[sent..])?;
    stream.shutdown(Shutdown::Write)?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply)?;
    Ok(serde_json::from_slice(&reply)?)
}

/// Replaces any existing socket file, so the caller must hold the directory's lock.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    _ = fs::remove_file(path);
    let listener = with_short_path(path, |path| UnixListener::bind(path))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// The process that listens on a socket.
pub struct SocketOwner {
    /// The process id, or 0 if the process is in a PID namespace that this process cannot see.
    pub process: u32,
    pub user: u32,
}

pub fn listener_at(path: &Path) -> io::Result<SocketOwner> {
    with_short_path(path, socket_owner)
}

/// Like [`listener_at`], for a socket in the abstract namespace.
pub fn listener_named(name: &str) -> io::Result<SocketOwner> {
    socket_owner(Path::new(&format!("\0{name}")))
}

fn socket_owner(path: &Path) -> io::Result<SocketOwner> {
    // A blocking `connect` would hang forever if the listener accepts nothing and its backlog is full.
    let stream = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    stream.connect(&SockAddr::unix(path)?)?;
    // rustix's wrapper is not used, because it cannot represent the process id 0 of a peer in another PID namespace.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `peer` has the type that this option is written as, and `len` is its size.
    let failed = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    if failed != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(SocketOwner { process: peer.pid.unsigned_abs(), user: peer.uid })
}

/// Reads the first bytes of a request, and the descriptor that came with them.
pub fn receive(stream: impl AsFd) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut bytes = vec![0; 4096];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let first = rustix::net::recvmsg(
        &stream,
        &mut [IoSliceMut::new(&mut bytes)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    bytes.truncate(first.bytes);
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok((bytes, fd))
}

/// A Unix socket address holds at most 107 bytes. A longer path is opened through a descriptor for its directory.
fn with_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if path.as_os_str().len() > 107 => {
            let directory = fs::File::open(parent)?;
            open(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => open(path),
    }
}
