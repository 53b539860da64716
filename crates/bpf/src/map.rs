//! BPF maps with 32-bit keys.

use std::{fs, io, marker::PhantomData, os::fd::OwnedFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::syscall::{self, Command, input, number, output};

const ARRAY: u32 = 2;
const PER_CPU_ARRAY: u32 = 6;

pub struct Map<V: ?Sized> {
    fd: OwnedFd,
    /// How many values one key has: one for each possible CPU in a per-CPU map.
    copies: usize,
    value: PhantomData<V>,
}

#[repr(C)]
struct Element {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
}

impl<V: ?Sized> Map<V> {
    /// # Safety
    ///
    /// `value` must be the address of all the copies of a value, if the command takes one.
    unsafe fn call(&self, command: Command, key: u32, value: u64) -> io::Result<()> {
        let mut element = Element { map: number(&self.fd), padding: 0, key: input(&key), value };
        // SAFETY: the map's keys are four bytes long, and the caller vouches for the value.
        unsafe { syscall::call(command, &mut element) }.map(drop)
    }
}

impl<V: FromBytes + IntoBytes + Immutable + Clone> Map<V> {
    /// Fails unless the map's keys and values have the right sizes.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let [kind, _id, key_size, value_size] = syscall::info(&fd)?;
        let is_per_cpu = kind == PER_CPU_ARRAY;
        if key_size != 4 || value_size as usize != size_of::<V>() || (is_per_cpu && value_size % 8 != 0) {
            return Err(io::Error::other(format!("a map does not hold {}", std::any::type_name::<V>())));
        }
        Ok(Self { fd, copies: if is_per_cpu { possible_cpus()? } else { 1 }, value: PhantomData })
    }

    /// The key's value, or each CPU's.
    pub fn get(&self, key: u32) -> io::Result<Vec<V>> {
        let mut values = vec![V::new_zeroed(); self.copies];
        // SAFETY: there is room for every copy, and any bytes make a `V`.
        unsafe { self.call(Command::MapLookup, key, output(&mut values[..])) }?;
        Ok(values)
    }

    pub fn set(&self, key: u32, value: &V) -> io::Result<()> {
        let values = vec![value.clone(); self.copies];
        // SAFETY: these are all the copies.
        unsafe { self.call(Command::MapUpdate, key, input(&values[..])) }
    }

    pub fn delete(&self, key: u32) -> io::Result<()> {
        // SAFETY: the command takes no value.
        unsafe { self.call(Command::MapDelete, key, 0) }
    }
}

/// Creates an array with one element.
pub(crate) fn holding(bytes: &[u8]) -> io::Result<OwnedFd> {
    let (key_size, value_size, entries) = (4, bytes.len() as u32, 1);
    // SAFETY: the arguments hold no address.
    let fd = unsafe { syscall::open(Command::MapCreate, &mut [ARRAY, key_size, value_size, entries]) }?;
    let map = Map::<[u8]> { fd, copies: 1, value: PhantomData };
    // SAFETY: the map's value is as long as `bytes`.
    unsafe { map.call(Command::MapUpdate, 0, input(bytes)) }?;
    Ok(map.fd)
}

/// An upper bound. The file lists ranges in order, as in `0-3,8-11`.
fn possible_cpus() -> io::Result<usize> {
    let list = fs::read_to_string("/sys/devices/system/cpu/possible")?;
    let last = list.trim().rsplit([',', '-']).next().unwrap_or_default();
    Ok(last.parse::<usize>().map_err(io::Error::other)? + 1)
}
