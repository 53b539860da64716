//! Attaches programs to a link without a qdisc, which takes Linux 6.6.
//!
//! No BPF link is made, so a program stays attached when the process exits, and nothing has to be pinned.

use std::io;

use crate::{
    Program,
    syscall::{self, Command, number, output},
};

const REPLACE: u32 = 1 << 2;
/// The kernel's limit for one hook.
const MAX_PROGRAMS: usize = 64;

#[derive(Clone, Copy)]
pub enum Hook {
    Ingress = 46,
    Egress = 47,
}

#[repr(C)]
#[derive(Default)]
struct Query {
    link: u32,
    hook: u32,
    flags: [u32; 2],
    ids: u64,
    count: u32,
    padding: u32,
    /// The kernel writes a revision here, even if it is told that the arguments end earlier.
    rest: [u64; 4],
}

/// The ids of a hook's programs, in the order in which they run. None if the kernel has no tcx, or this
/// process may not use it.
pub fn programs(link: u32, hook: Hook) -> io::Result<Option<Vec<u32>>> {
    let mut ids = [0; MAX_PROGRAMS];
    let mut query = Query {
        link,
        hook: hook as u32,
        ids: output(&mut ids),
        count: MAX_PROGRAMS as u32,
        ..Query::default()
    };
    // SAFETY: `ids` has room for `count` ids, and the other addresses are zero.
    match unsafe { syscall::call(Command::ProgramQuery, &mut query) } {
        Ok(_) => Ok(Some(ids[..query.count as usize].into())),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPERM | libc::ENOSYS)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Attaches `program` after all others.
pub fn append(link: u32, hook: Hook, program: &Program) -> io::Result<()> {
    change(Command::ProgramAttach, [link, number(program), hook as u32, 0, 0])
}

/// Every packet meets exactly one of the two.
pub fn replace(link: u32, hook: Hook, old: &Program, new: &Program) -> io::Result<()> {
    change(Command::ProgramAttach, [link, number(new), hook as u32, REPLACE, number(old)])
}

pub fn detach(link: u32, hook: Hook, program: &Program) -> io::Result<()> {
    change(Command::ProgramDetach, [link, number(program), hook as u32, 0, 0])
}

fn change(command: Command, mut arguments: [u32; 5]) -> io::Result<()> {
    // SAFETY: the arguments hold no address.
    unsafe { syscall::call(command, &mut arguments) }.map(drop)
}
