//! The bytes that an instruction touches. The fault's own address may be any of them, and has no length.

use std::{ffi::c_void, ops::Range, ptr, slice};

use iced_x86::{
    Decoder, DecoderError, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register,
    UsedMemory,
};
use smallvec::SmallVec;

use crate::{
    frames::{self, Owner},
    pages::PAGE,
};

type Registers = [i64; 23];

const LONGEST: usize = 15;
const DIRECTION_FLAG: i64 = 0x400;

pub struct Touch {
    pub bytes: Range<usize>,
    pub is_store: bool,
    /// Whether it is all of a `rep movs` or a `rep stos`.
    pub is_repeated: bool,
}

fn decode(address: usize) -> Instruction {
    let within = |len| {
        // SAFETY: the processor has fetched the instruction, and the second try is only for one that crosses a page.
        let code = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len) };
        let mut decoder = Decoder::with_ip(64, code, address as u64, 0);
        Some(decoder.decode()).filter(|_| decoder.last_error() != DecoderError::NoMoreBytes)
    };
    within(LONGEST.min(PAGE - address % PAGE)).or_else(|| within(LONGEST)).unwrap_or_default()
}

fn value(registers: &Registers, register: Register) -> Option<u64> {
    use libc::*;
    const GENERAL: [i32; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    match register {
        Register::ES | Register::CS | Register::SS | Register::DS => Some(0),
        _ => register
            .is_gpr()
            .then(|| registers[GENERAL[register.full_register().number()] as usize] as u64),
    }
}

/// Whether an instruction is in one of the C library's functions that may read beyond their arguments.
fn may_read_ahead(address: usize) -> bool {
    unsafe extern "C" {
        fn _Unwind_FindEnclosingFunction(return_address: usize) -> *const c_void;
    }
    // SAFETY: it only looks the address up.
    let function = || unsafe { _Unwind_FindEnclosingFunction(address + 1) };
    frames::owner(address) == Owner::System && function() != libc::memmove as *const c_void
}

/// It leaves out what it cannot be sure of: masked accesses, gathers, scatters and saved states.
pub fn touches(registers: &Registers) -> SmallVec<[Touch; 2]> {
    use Mnemonic::*;
    let address = registers[libc::REG_RIP as usize] as usize;
    let instruction = decode(address);
    let mnemonic = instruction.mnemonic();
    let has_mask = matches!(
        mnemonic,
        Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq | Maskmovdqu | Vmaskmovdqu
    );
    if has_mask || instruction.op_mask() != Register::None {
        return SmallVec::new();
    }
    let is_repeated = instruction.is_string_instruction()
        && instruction.has_rep_prefix()
        && matches!(mnemonic, Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq)
        && registers[libc::REG_EFL as usize] & DIRECTION_FLAG == 0;
    let touch = |memory: &UsedMemory| {
        let start =
            memory.virtual_address(0, |register, _, _| value(registers, register))? as usize;
        let is_store = match memory.access() {
            OpAccess::None | OpAccess::NoMemAccess => return None,
            access => !matches!(access, OpAccess::Read | OpAccess::CondRead),
        };
        let len = match memory.memory_size().size() {
            _ if is_repeated => {
                instruction.memory_size().size() * registers[libc::REG_RCX as usize] as usize
            }
            // Such a function is sure to need only the byte that an argument points to.
            16.. if !is_store && may_read_ahead(address) => {
                let arguments = [libc::REG_RDI, libc::REG_RSI]
                    .map(|register| registers[register as usize] as usize);
                usize::from(arguments.contains(&start))
            }
            len => len,
        };
        (len > 0).then(|| Touch { bytes: start..start.saturating_add(len), is_store, is_repeated })
    };
    InstructionInfoFactory::new()
        .info(&instruction)
        .used_memory()
        .iter()
        .filter_map(touch)
        .collect()
}
