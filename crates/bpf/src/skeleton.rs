//! Runs a light skeleton, which is what `bpftool gen skeleton --use-loader` makes of a BPF object.
//!
//! libbpf compiles its own steps into a BPF program, the loader. Run once, that creates the maps, finds kernel
//! functions in the kernel or its modules, has the kernel relocate accesses to its structures, and loads the programs.

use std::{
    ffi::CStr,
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use crate::{
    Program, map,
    syscall::{self, Command, input, number, output},
};

const SYSCALL_PROGRAM: u32 = 31;
const SLEEPABLE: u32 = 1 << 4;
/// Enough for the verifier's whole trace. A kernel before 6.4 fails if the trace does not fit.
const LOG_SIZE: usize = 8 << 20;

pub struct Skeleton<const MAPS: usize, const PROGRAMS: usize> {
    loader: &'static [u8],
    object: &'static [u8],
}

/// In the order of the skeleton's C structure.
pub struct Loaded<const MAPS: usize, const PROGRAMS: usize> {
    pub maps: [OwnedFd; MAPS],
    pub programs: [io::Result<Program>; PROGRAMS],
}

/// `struct bpf_loader_ctx` of libbpf's `skel_internal.h`, and what follows it in a skeleton.
#[repr(C)]
struct Context<const MAPS: usize, const PROGRAMS: usize> {
    size: u32,
    flags: u32,
    log_level: u32,
    log_size: u32,
    log: u64,
    maps: [MapDescription; MAPS],
    programs: [i32; PROGRAMS],
}

#[repr(C)]
struct MapDescription {
    fd: i32,
    max_entries: u32,
    initial_value: u64,
}

#[repr(C)]
#[derive(Default)]
struct LoadArguments {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    log_and_version: [u32; 5],
    flags: u32,
    name_and_types: [u64; 9],
    fd_array: u64,
}

#[repr(C)]
#[derive(Default)]
struct RunArguments {
    program: u32,
    result: i32,
    packets: [u64; 4],
    context_size: u32,
    context_size_out: u32,
    context: u64,
}

impl<const MAPS: usize, const PROGRAMS: usize> Skeleton<MAPS, PROGRAMS> {
    /// # Safety
    ///
    /// These must be the two halves of one skeleton, which has these numbers of maps and programs. A loader can make
    /// any `bpf` call in this process's name.
    pub const unsafe fn new(loader: &'static [u8], object: &'static [u8]) -> Self {
        Self { loader, object }
    }

    /// `max_entries` overrides each map's size, unless it is 0. If the verifier refuses a program, the error has its reason.
    pub fn load(&self, max_entries: [u32; MAPS]) -> io::Result<Loaded<MAPS, PROGRAMS>> {
        self.run(max_entries, &mut []).or_else(|_| {
            let mut log = vec![0; LOG_SIZE];
            self.run(max_entries, &mut log).map_err(|error| {
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                let is_statistics = |line: &&str| line.starts_with("processed ");
                match log.lines().rfind(|line| !is_statistics(line)) {
                    Some(reason) => io::Error::other(format!("{error}: {reason}")),
                    None => error,
                }
            })
        })
    }

    fn run(&self, max_entries: [u32; MAPS], log: &mut [u8]) -> io::Result<Loaded<MAPS, PROGRAMS>> {
        let object = map::holding(self.object)?;
        let fd_array = [number(&object)];
        let mut load = LoadArguments {
            kind: SYSCALL_PROGRAM,
            instruction_count: (self.loader.len() / 8) as u32,
            instructions: input(self.loader),
            licence: input(c"Dual BSD/GPL"),
            flags: SLEEPABLE,
            fd_array: input(&fd_array),
            ..LoadArguments::default()
        };
        // SAFETY: the addresses are those of the instructions, a C string, and the one descriptor that a loader uses.
        let loader = unsafe { syscall::open(Command::ProgramLoad, &mut load) }?;

        let mut context = Context {
            size: size_of::<Context<MAPS, PROGRAMS>>() as u32,
            flags: 0,
            log_level: (!log.is_empty()).into(),
            log_size: log.len() as u32,
            log: if log.is_empty() { 0 } else { output(log) },
            maps: max_entries.map(|max_entries| MapDescription { fd: -1, max_entries, initial_value: 0 }),
            programs: [-1; PROGRAMS],
        };
        let mut run = RunArguments {
            program: number(&loader),
            context_size: context.size,
            context: output(&mut context),
            ..RunArguments::default()
        };
        // SAFETY: the kernel writes the context back, and the verifier's log to `log`.
        unsafe { syscall::call(Command::ProgramRun, &mut run) }?;
        if run.result < 0 {
            return Err(io::Error::from_raw_os_error(-run.result));
        }
        // SAFETY: a loader that succeeds has opened each of these descriptors, and keeps none.
        let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(Loaded {
            maps: context.maps.map(|map| own(map.fd)),
            programs: context.programs.map(|fd| Program::new(own(fd))),
        })
    }
}
