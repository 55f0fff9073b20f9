//! The operations that a rail carries out.

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr::NonNull,
};

use libfabric_sys as sys;
use osc_rdma::{
    btl::AtomicKind,
    memory::Span,
    reduce::{Element, Op},
};

use super::{Descriptor, Fault, Rail};

/// An operation's libfabric context. It never moves, and is large enough for `FI_CONTEXT2`.
pub struct Context(NonNull<Record>);

#[repr(C)]
struct Record {
    for_provider: UnsafeCell<sys::fi_context2>,
    vectors: UnsafeCell<Vectors>,
    index: usize,
}

/// What a call names by pointer. Under `FI_ASYNC_IOV` the provider reads it until the completion.
#[derive(Default)]
struct Vectors {
    local: [sys::iovec; 3],
    remote: [sys::fi_rma_iov; 2],
    /// An atomic's operand, value to compare with and result.
    operands: [sys::fi_ioc; 3],
    target: sys::fi_rma_ioc,
    descriptor: [*mut c_void; 3],
}

// SAFETY: the record is owned like a box, and only the provider looks at its pointers.
unsafe impl Send for Context {}

impl Context {
    /// A context that completions will name by `index`.
    pub fn new(index: usize) -> Self {
        let (for_provider, vectors) = Default::default();
        Self(Box::leak(Box::new(Record { for_provider, vectors, index })).into())
    }

    /// # Safety
    /// `raw` must be null, or come from a context that still lives.
    pub(super) unsafe fn index_of(raw: *mut c_void) -> Option<usize> {
        // SAFETY: the caller vouches for it.
        unsafe { raw.cast::<Record>().as_ref() }.map(|record| record.index)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A local operand, as one rail knows it.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    /// The bytes.
    pub span: Span,
    /// Their registration.
    pub descriptor: Descriptor,
}

/// The start of a remote operand, as one rail knows it.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// In the address space of its registration.
    pub address: u64,
    /// The registration's key on this rail.
    pub key: u64,
}

/// An atomic operation in libfabric's terms.
#[derive(Clone, Copy, Debug)]
pub struct AtomicCall {
    datatype: sys::fi_datatype,
    op: sys::fi_op,
    /// Zero, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
    class: u64,
    /// The bytes in an element.
    pub element_size: usize,
}

impl AtomicCall {
    /// `None` if libfabric has no such operation.
    pub fn new(kind: AtomicKind, element: Element) -> Option<Self> {
        let (datatype, element_size) = match element {
            Element::I8 => (sys::FI_INT8, 1),
            Element::U8 => (sys::FI_UINT8, 1),
            Element::I16 => (sys::FI_INT16, 2),
            Element::U16 => (sys::FI_UINT16, 2),
            Element::I32 => (sys::FI_INT32, 4),
            Element::U32 => (sys::FI_UINT32, 4),
            Element::I64 => (sys::FI_INT64, 8),
            Element::U64 => (sys::FI_UINT64, 8),
            Element::F32 => (sys::FI_FLOAT, 4),
            Element::F64 => (sys::FI_DOUBLE, 8),
            _ => return None,
        };
        let (op, class) = match kind {
            AtomicKind::Update(Op::NoOp) => return None,
            AtomicKind::Update(op) => (Self::op(op)?, 0),
            AtomicKind::Fetch(op) => (Self::op(op)?, sys::FI_FETCH_ATOMIC),
            AtomicKind::CompareSwap => (sys::FI_CSWAP, sys::FI_COMPARE_ATOMIC),
        };
        Some(Self { datatype, op, class, element_size })
    }

    fn op(op: Op) -> Option<sys::fi_op> {
        Some(match op {
            Op::Sum => sys::FI_SUM,
            Op::Prod => sys::FI_PROD,
            Op::Min => sys::FI_MIN,
            Op::Max => sys::FI_MAX,
            Op::LogicalAnd => sys::FI_LAND,
            Op::LogicalOr => sys::FI_LOR,
            Op::LogicalXor => sys::FI_LXOR,
            Op::BitAnd => sys::FI_BAND,
            Op::BitOr => sys::FI_BOR,
            Op::BitXor => sys::FI_BXOR,
            Op::Replace => sys::FI_ATOMIC_WRITE,
            Op::NoOp => sys::FI_ATOMIC_READ,
            Op::MinLoc | Op::MaxLoc => return None,
        })
    }
}

/// What to do with a local operand.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Fill it with a message from anybody.
    Receive,
    /// Send it.
    Send,
    /// Send it with some unregistered bytes before its last one.
    SendWith(Span),
    /// Copy it to a peer, asking for `FI_DELIVERY_COMPLETE`.
    Write(Remote),
    /// Fill it from a peer. So many of its first bytes travel last, as a second range.
    Read(Remote, usize),
    /// Use its thirds as the operand, the value to compare with, and the result.
    Atomic(Remote, AtomicCall),
}

impl Rail {
    /// How many elements the provider takes in one such call.
    pub fn atomic_limit(&self, call: AtomicCall) -> usize {
        let mut found = sys::fi_atomic_attr::default();
        // SAFETY: the domain is open.
        let code = unsafe {
            sys::fi_query_atomic(self.domain.0, call.datatype, call.op, &mut found, call.class)
        };
        if code == 0 && found.size == call.element_size { found.count } else { 0 }
    }

    /// Sends a short message with no completion. Returns false if the provider did not take it.
    pub fn inject(&mut self, message: &[u8], peer: sys::fi_addr_t) -> bool {
        // SAFETY: the provider copies the message before it returns.
        sys::on_our_behalf(|| unsafe {
            sys::fi_inject(self.endpoint.0, message.as_ptr().cast(), message.len(), peer) == 0
        })
    }

    /// Starts an operation. Returns false if the provider has no room for it now.
    ///
    /// # Safety
    /// The operand, its registration and the context must last, and serve nothing else, until the
    /// operation's completion or the endpoint's end.
    pub unsafe fn post(
        &mut self,
        request: Request,
        local: Local,
        peer: sys::fi_addr_t,
        context: &Context,
    ) -> Result<bool, Fault> {
        // SAFETY: the context serves no other operation, so nobody reads its vectors.
        let vectors = unsafe { &mut *context.0.as_ref().vectors.get() };
        let (endpoint, context) = (self.endpoint.0, context.0.as_ptr().cast());
        let (start, len) = (local.span.start().cast::<c_void>(), local.span.len());
        let descriptor = local.descriptor.0;
        // SAFETY: the caller vouches for what outlives the call.
        let code = sys::on_our_behalf(|| unsafe {
            match request {
                Request::Receive => sys::fi_recv(endpoint, start, len, descriptor, peer, context),
                Request::Send => sys::fi_send(endpoint, start, len, descriptor, peer, context),
                Request::SendWith(middle) => {
                    let last = start.wrapping_byte_add(len - 1);
                    let parts =
                        [(start, len - 1), (middle.start().cast(), middle.len()), (last, 1)];
                    vectors.local =
                        parts.map(|(iov_base, iov_len)| sys::iovec { iov_base, iov_len });
                    vectors.descriptor = [descriptor; 3];
                    let (parts, descriptors) =
                        (vectors.local.as_ptr(), vectors.descriptor.as_mut_ptr());
                    sys::fi_sendv(endpoint, parts, descriptors, 3, peer, context)
                }
                Request::Write(remote) | Request::Read(remote, _) => {
                    let head = if let Request::Read(_, head) = request { head } else { 0 };
                    let (parts, count) =
                        ([(head, len - head), (0, head)], 1 + usize::from(head > 0));
                    let [first, second] = parts.map(|(at, len)| sys::iovec {
                        iov_base: start.wrapping_byte_add(at),
                        iov_len: len,
                    });
                    vectors.local = [first, second, sys::iovec::default()];
                    vectors.remote = parts.map(|(at, len)| sys::fi_rma_iov {
                        addr: remote.address + at as u64,
                        len,
                        key: remote.key,
                    });
                    vectors.descriptor = [descriptor; 3];
                    let message = sys::fi_msg_rma {
                        msg_iov: vectors.local.as_ptr(),
                        desc: vectors.descriptor.as_mut_ptr(),
                        iov_count: count,
                        addr: peer,
                        rma_iov: vectors.remote.as_ptr(),
                        rma_iov_count: count,
                        context,
                        data: 0,
                    };
                    match request {
                        Request::Write(_) => sys::fi_writemsg(endpoint, &message, DELIVERED),
                        _ => sys::fi_readmsg(endpoint, &message, sys::FI_COMPLETION),
                    }
                }
                Request::Atomic(remote, call) => {
                    post_atomic(endpoint, call, local, peer, remote, vectors, context)
                }
            }
        });
        match code as c_int {
            0 => Ok(true),
            code if code == -sys::FI_EAGAIN => Ok(false),
            code => Err(self.fault(code)),
        }
    }
}

const DELIVERED: u64 = sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE;

/// # Safety
/// As for [`Rail::post`].
unsafe fn post_atomic(
    endpoint: *mut sys::fid_ep,
    call: AtomicCall,
    local: Local,
    peer: sys::fi_addr_t,
    remote: Remote,
    vectors: &mut Vectors,
    context: *mut c_void,
) -> isize {
    let third = local.span.len() / 3;
    let count = third / call.element_size;
    vectors.operands = [0, 1, 2].map(|part| sys::fi_ioc {
        addr: local.span.start().wrapping_add(part * third).cast(),
        count,
    });
    vectors.target = sys::fi_rma_ioc { addr: remote.address, count, key: remote.key };
    vectors.descriptor = [local.descriptor.0; 3];
    let [operand, compare, result] = &mut vectors.operands;
    let descriptor = vectors.descriptor.as_mut_ptr();
    let message = sys::fi_msg_atomic {
        msg_iov: operand,
        desc: descriptor,
        iov_count: 1,
        addr: peer,
        rma_iov: &vectors.target,
        rma_iov_count: 1,
        datatype: call.datatype,
        op: call.op,
        context,
        data: 0,
    };
    let fetched = sys::FI_COMPLETION;
    // SAFETY: the caller vouches for the operands.
    unsafe {
        match call.class {
            sys::FI_COMPARE_ATOMIC => sys::fi_compare_atomicmsg(
                endpoint, &message, compare, descriptor, 1, result, descriptor, 1, fetched,
            ),
            sys::FI_FETCH_ATOMIC => {
                sys::fi_fetch_atomicmsg(endpoint, &message, result, descriptor, 1, fetched)
            }
            _ => sys::fi_atomicmsg(endpoint, &message, DELIVERED),
        }
    }
}
