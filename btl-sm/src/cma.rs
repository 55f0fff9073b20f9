//! Cross-memory attach: the kernel copies between the private memory of two processes.

use std::{fs, process, ptr};

use bytemuck::{Pod, Zeroable};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};
use osc_rdma::{btl::BtlError, memory::Span};

use crate::{cannot, host::unique_id};

/// Checks that the ranks of a job on this host could use cross-memory attach, and says why if not.
pub fn probe_cma() -> Result<(), BtlError> {
    ProbeTarget::new().probe().run()?;
    match ptrace_scope() {
        scope @ 2.. => Err(BtlError::Failed(format!(
            "cross-memory attach is forbidden: kernel.yama.ptrace_scope is {scope}, not 0 or 1"
        ))),
        _ => Ok(()),
    }
}

/// Lets the other ranks attach where Yama would admit only ancestors. Other users stay shut out.
pub(crate) fn admit_peers() {
    // Naming just the launcher would replace the same setting of Open MPI's, and could break its own
    // transfers. Without Yama the call fails, and any other failure shows when peers probe.
    // SAFETY: this option takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
}

fn ptrace_scope() -> u32 {
    let setting = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    setting.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

/// A random word in private memory. Whoever can read it has reached this very process.
pub(crate) struct ProbeTarget(Box<u64>);

impl ProbeTarget {
    pub fn new() -> Self {
        Self(Box::new(unique_id()))
    }

    pub fn probe(&self) -> Probe {
        let address = ptr::from_ref(&*self.0).expose_provenance() as u64;
        Probe { pid: process::id().into(), address, value: *self.0 }
    }
}

/// Where a [`ProbeTarget`] is, and what it holds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Probe {
    pid: u64,
    address: u64,
    value: u64,
}

impl Probe {
    pub fn is_of_this_process(&self) -> bool {
        self.pid == u64::from(process::id())
    }

    /// Reads the word, to see whether cross-memory attach reaches its process.
    pub fn run(&self) -> Result<Process, BtlError> {
        let process = Process(self.pid as libc::pid_t);
        let mut found = !self.value;
        // SAFETY: the span is a local variable.
        unsafe {
            process.read(self.address, Span::new((&raw mut found).cast(), size_of::<u64>()))
        }?;
        if found != self.value {
            return Err(BtlError::Failed(format!(
                "process {} is not the peer that it should be",
                self.pid
            )));
        }
        Ok(process)
    }
}

/// A process that cross-memory attach was seen to reach.
#[derive(Clone, Copy)]
pub(crate) struct Process(libc::pid_t);

impl Process {
    /// Whether it is certainly gone.
    pub fn has_ended(self) -> bool {
        kill(Pid::from_raw(self.0), None) == Err(Errno::ESRCH)
    }

    /// Copies from the address `from` of the process.
    ///
    /// # Safety
    /// `to` must be the caller's to write.
    pub unsafe fn read(self, from: u64, to: Span) -> Result<(), BtlError> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(libc::SYS_process_vm_readv, to, from) }
    }

    /// Copies to the address `to` of the process.
    ///
    /// # Safety
    /// The process must have opened that memory to its peers.
    pub unsafe fn write(self, from: Span, to: u64) -> Result<(), BtlError> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(libc::SYS_process_vm_writev, from, to) }
    }

    /// # Safety
    /// The side that `call` writes to must be the caller's to write.
    unsafe fn copy(self, call: libc::c_long, local: Span, remote: u64) -> Result<(), BtlError> {
        // One call moves less than 2 GiB, and stops short at a page that it cannot reach.
        let mut done = 0;
        while done < local.len() {
            let rest = |start: usize| libc::iovec {
                iov_base: ptr::with_exposed_provenance_mut(start.wrapping_add(done)),
                iov_len: local.len() - done,
            };
            let (here, there) = (rest(local.start().expose_provenance()), rest(remote as usize));
            // SAFETY: the kernel checks both ranges, and the caller answers for the one written.
            let moved =
                unsafe { libc::syscall(call, self.0, &here, 1usize, &there, 1usize, 0usize) };
            if moved <= 0 {
                let cause = if moved == 0 { Errno::EFAULT } else { Errno::last() };
                return Err(cannot(
                    format_args!("attach to the memory of process {}", self.0),
                    cause,
                ));
            }
            done += moved as usize;
        }
        Ok(())
    }
}
