//! Steps through ordinary frames by rules that each thread remembers.
//!
//! The system's unwinder searches and runs a function's unwind table at every step, which every new window would pay
//! for. Nearly all frames are a fixed distance from `rsp` or `rbp`, and any other is left to that unwinder.

use std::{arch::asm, cell::RefCell, ffi::c_void, ptr, slice};

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, NativeEndian, RegisterRule, UnwindContext,
    UnwindSection, X86_64,
};
use rsrdma_abi::loader;
use rustc_hash::FxHashMap;

unsafe extern "C" {
    fn _Unwind_Find_FDE(instruction: *const c_void, bases: *mut [usize; 3]) -> *const u32;
}

/// How to get from a frame to its caller's.
#[derive(Clone, Copy)]
enum Rule {
    /// The frame ends `size` bytes above `rsp` or `rbp`. The caller's `rbp` may be saved at an offset from that end.
    Ordinary {
        is_from_rbp: bool,
        size: isize,
        saved_rbp: Option<isize>,
    },
    Outermost,
}

#[derive(Default)]
struct Rules {
    /// A library that is loaded may take the addresses of one that was closed.
    load_count: u64,
    by_address: FxHashMap<usize, Option<Rule>>,
}

thread_local!(static RULES: RefCell<Rules> = RefCell::default());

/// As [`super::walk`]. At a frame that it has no rule for, it fails with that frame's stack pointer.
#[inline(never)]
pub(super) fn walk(visit: &mut dyn FnMut(usize) -> bool) -> Result<(), usize> {
    let (mut address, mut rsp, mut rbp): (usize, usize, usize);
    // SAFETY: it only copies registers. The outputs are named, so that none of them is `rbp`.
    unsafe {
        asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") address, out("rcx") rsp, out("rdx") rbp,
            options(nomem, nostack, preserves_flags));
    }
    // Handlers of `atexit` run after the thread's own data has been dropped.
    let walked = RULES.try_with(|rules| {
        let mut rules = rules.try_borrow_mut().map_err(|_| rsp)?;
        let load_count = loader::load_count();
        if std::mem::replace(&mut rules.load_count, load_count) != load_count {
            rules.by_address.clear();
        }
        loop {
            let rule = rules.by_address.entry(address).or_insert_with(|| read_rule(address - 1));
            let Rule::Ordinary { is_from_rbp, size, saved_rbp } = rule.ok_or(rsp)? else {
                return Ok(());
            };
            rsp = if is_from_rbp { rbp } else { rsp }.wrapping_add_signed(size);
            // SAFETY: the function's own table says that these words are in its frame, which this thread is in.
            let read = |offset| unsafe {
                ptr::with_exposed_provenance::<usize>(rsp.wrapping_add_signed(offset))
                    .read_volatile()
            };
            (address, rbp) = (read(-8), saved_rbp.map_or(rbp, read));
            if address == 0 || !visit(address) {
                return Ok(());
            }
        }
    });
    walked.unwrap_or(Err(rsp))
}

#[cold]
fn read_rule(instruction: usize) -> Option<Rule> {
    // SAFETY: the code is on the stack, so its table is loaded. A function's record starts with its length and the
    // distance back to the record that it shares with others.
    let (records, offset) = unsafe {
        let own = _Unwind_Find_FDE(ptr::without_provenance(instruction), &mut [0; 3]);
        if own.is_null() || own.read_unaligned() == u32::MAX {
            return None;
        }
        let offset = (own.add(1).read_unaligned() as usize).checked_sub(4)?;
        let length = offset + 4 + own.read_unaligned() as usize;
        (slice::from_raw_parts(own.cast::<u8>().sub(offset), length), offset)
    };
    let table = EhFrame::new(records, NativeEndian);
    let bases = BaseAddresses::default().set_eh_frame(records.as_ptr().addr() as u64);
    let own =
        table.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
    let mut context = UnwindContext::new();
    let row = own.unwind_info_for_address(&table, &bases, &mut context, instruction as u64).ok()?;
    match row.register(X86_64::RA)? {
        RegisterRule::Undefined => return Some(Rule::Outermost),
        RegisterRule::Offset(-8) => {}
        _ => return None,
    }
    let saved_rbp = match row.register(X86_64::RBP) {
        None | Some(RegisterRule::SameValue) => None,
        Some(RegisterRule::Offset(offset)) => Some(offset as isize),
        Some(_) => return None,
    };
    let &CfaRule::RegisterAndOffset { register: base @ (X86_64::RSP | X86_64::RBP), offset } =
        row.cfa()
    else {
        return None;
    };
    Some(Rule::Ordinary { is_from_rbp: base == X86_64::RBP, size: offset as isize, saved_rbp })
}
