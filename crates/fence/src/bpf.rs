//! A cgroup's device program, and the two calls of `bpf(2)` that put it in force.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::DeviceNumber;

// From Linux's `uapi/linux/bpf.h`.
const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const DEVICE_IS_CHARACTER: i32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const MOVE: u8 = 0xb7;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

/// The registers. The program is called with `REQUEST` pointing at three words: the device's type
/// in the low half of the first, its major and its minor.
const RETURN_VALUE: u8 = 0;
const REQUEST: u8 = 1;
const TYPE: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;

#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

fn instruction(code: u8, destination: u8, source: u8, offset: i16, value: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") {
        source << 4 | destination
    } else {
        destination << 4 | source
    };
    Instruction { code, registers, offset, value }
}

fn return_with(is_allowed: bool) -> [Instruction; 2] {
    [instruction(MOVE, RETURN_VALUE, 0, 0, is_allowed.into()), instruction(EXIT, 0, 0, 0, 0)]
}

/// A program that allows every device but `devices`.
pub fn denying(devices: &[DeviceNumber]) -> Vec<Instruction> {
    let mut program = vec![
        instruction(LOAD_WORD, TYPE, REQUEST, 0, 0),
        instruction(LOAD_WORD, MAJOR, REQUEST, 4, 0),
        instruction(LOAD_WORD, MINOR, REQUEST, 8, 0),
        instruction(AND, TYPE, 0, 0, 0xffff),
        instruction(JUMP_IF_EQUAL, TYPE, 0, 2, DEVICE_IS_CHARACTER),
    ];
    program.extend(return_with(true));
    for device in devices {
        program.push(instruction(JUMP_UNLESS_EQUAL, MAJOR, 0, 3, device.major as i32));
        program.push(instruction(JUMP_UNLESS_EQUAL, MINOR, 0, 2, device.minor as i32));
        program.extend(return_with(false));
    }
    program.extend(return_with(true));
    program
}

/// The first fields of `bpf_attr` for each call. The kernel takes the rest to be zero.
#[repr(C)]
struct Load {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
}

#[repr(C)]
struct Attach {
    cgroup: u32,
    program: u32,
    attach_type: u32,
    flags: u32,
}

#[allow(unsafe_code)]
pub fn load_device_program(program: &[Instruction]) -> io::Result<OwnedFd> {
    let request = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        instruction_count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: the kernel only reads the request and what it points to, all of which outlive the call.
    let result = unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &request, size_of::<Load>()) };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has just opened this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

#[allow(unsafe_code)]
pub fn attach_device_program(program: &OwnedFd, cgroup: &File) -> io::Result<()> {
    let request = Attach {
        cgroup: cgroup.as_raw_fd() as u32,
        program: program.as_raw_fd() as u32,
        attach_type: ATTACH_CGROUP_DEVICE,
        // With no flags the program replaces the cgroup's last one; a restarting container would
        // otherwise pile up too many. Programs that systemd or Docker gave parent cgroups still run.
        flags: 0,
    };
    // SAFETY: the kernel only reads the request, which holds no pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &request, size_of::<Attach>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
