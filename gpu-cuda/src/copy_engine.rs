//! Serves the mailbox without any multiprocessor: by the GPU's copy engines, and the CPU.
//!
//! A kernel can fill the GPU while it waits for this process: one of the application's that waits outside
//! rsrdma, or under MPS another process's. Then our launch cannot start. It is the last resort, because a copy that has been queued
//! cannot be taken back, and may be stuck behind one of the application's.

use std::{
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use osc_rdma::{
    memory::{Action, Allocation, Operand, Operation},
    range_lock::RangeLocks,
};

use crate::{
    driver::{Handle, Result, call},
    gpu::Gpu,
    lists,
    mailbox::{Board, Post},
    piece::{Piece, Run},
};

const RUN_LEN: usize = 128 << 10;
/// A copy of a few bytes that takes longer is stuck.
const PATIENCE: Duration = Duration::from_millis(10);

pub(crate) struct CopyEngine {
    gpu: Arc<Gpu>,
    stream: Handle,
    /// Room for a run of the target, the origin, the value to compare with and the result.
    scratch: Allocation,
}

impl CopyEngine {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let scratch = gpu.pinned.allocate(4 * RUN_LEN)?;
        Ok(Self { gpu: gpu.clone(), stream: gpu.copy_stream, scratch })
    }

    /// Applies a posted batch if it can, and returns whether it has.
    pub(crate) fn serve(&mut self, post: Post) -> Result<bool> {
        let Gpu { mailbox, .. } = &*self.gpu;
        // The CPU's update of a copy is not atomic against any kernel's.
        let is_safe = |piece: &Piece| {
            piece.action() == Action::Put || !self.gpu.contended.overlaps(piece.bounds())
        };
        // The batch may end at any moment, and its lists with it.
        let seems_safe = |piece: &Piece| match piece.is_listed() {
            true => is_safe(&piece.block(0, |_, _| 0)),
            false => is_safe(piece),
        };
        let Some(pieces) = mailbox.pieces(post).filter(|all| all.iter().all(seems_safe)) else {
            return Ok(false);
        };
        let _entered = self.gpu.enter()?;
        // The first look shows that copies get through, while the threads can still have the batch.
        if !self.is_board_idle()? {
            return Ok(false);
        }
        mailbox.withdraw(post);
        // A thread locks the board before it reads the post. So with an idle board, none will open it.
        let is_ours = self.is_board_idle()? && !mailbox.is_over(post.number);
        // SAFETY: only this thread can end the batch now, and its poster keeps the lists until then.
        let pieces = is_ours.then(|| unsafe { without_lists(&pieces) });
        let Some(pieces) = pieces.filter(|all| all.iter().all(is_safe)) else {
            mailbox.restore(post);
            return Ok(false);
        };
        for piece in &pieces {
            // SAFETY: the promise of the batch's poster.
            piece.runs(RUN_LEN).try_for_each(|run| unsafe { self.apply(piece.action(), run) })?;
        }
        self.synchronise()?;
        mailbox.finish(post);
        Ok(true)
    }

    /// False also if it cannot tell.
    fn is_board_idle(&self) -> Result<bool> {
        let (copy, start) = (self.scratch.span().start(), Instant::now());
        if !self.gpu.query(self.stream)? {
            return Ok(false);
        }
        // SAFETY: the scratch has room for a board, and no copy is using it.
        unsafe { self.copy(copy.addr(), self.gpu.board.start().addr(), size_of::<Board>()) }?;
        while !self.gpu.query(self.stream)? {
            if start.elapsed() > PATIENCE {
                return Ok(false);
            }
        }
        // SAFETY: the copy is over, and pinned memory is aligned.
        Ok(unsafe { copy.cast::<Board>().read() }.is_idle())
    }

    /// # Safety
    /// The operands that `action` uses must be valid until the stream has been synchronised.
    unsafe fn apply(&self, action: Action, run: Run) -> Result<()> {
        let Run { target, origin, compare, result, len } = run;
        let [own_target, own_origin, own_compare, own_result] =
            [0, 1, 2, 3].map(|n| self.scratch.span().start().wrapping_add(n * RUN_LEN));
        let is_pinned = |address| self.gpu.pinned.contains(address);
        // SAFETY: the caller's promise. The stream keeps the order of the copies, and the CPU touches the
        // scratch only after all earlier ones.
        unsafe {
            match action {
                Action::Put if is_pinned(target) || is_pinned(origin) => {
                    return self.copy(target, origin, len);
                }
                // The driver may use a kernel for a copy within the GPU.
                Action::Put => {
                    self.copy(own_origin.addr(), origin, len)?;
                    return self.copy(target, own_origin.addr(), len);
                }
                Action::CompareSwap(_) => self.copy(own_compare.addr(), compare, len)?,
                _ => {}
            }
            if action.writes() {
                self.copy(own_origin.addr(), origin, len)?;
            }
            self.copy(own_target.addr(), target, len)?;
            self.synchronise()?;
            let operation = Operation {
                compare: own_compare,
                ..Operation::packed(action, own_origin, own_result, len)
            };
            let locks = RangeLocks::default();
            osc_rdma::memory::apply(operation, Operand::Run(own_target), own_target, &locks);
            if action.fetches() {
                self.copy(result, own_result.addr(), len)?;
            }
            if action.writes() {
                self.copy(target, own_target.addr(), len)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// Both must have `len` bytes until the copy is over.
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        let [to, from] = [to, from].map(ptr::with_exposed_provenance_mut);
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu.driver, cuMemcpyAsync(to, from, len, self.stream)) }
    }

    fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream lasts as long as the context, which `serve` has entered.
        unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.stream)) }
    }
}

/// # Safety
/// Their lists must still be kept.
unsafe fn without_lists(pieces: &[Piece]) -> Vec<Piece> {
    // SAFETY: the caller's promise, and a list has an entry for each block.
    let read = |list, index| unsafe { lists::read(list, index) };
    let mut all = Vec::new();
    for piece in pieces {
        match piece.is_listed() {
            true => all.extend((0..piece.count()).map(|number| piece.block(number, read))),
            false => all.push(*piece),
        }
    }
    all
}

impl Drop for CopyEngine {
    fn drop(&mut self) {
        // A look at the board that was given up may still write to the scratch.
        _ = self.gpu.enter().map(|_entered| self.synchronise());
    }
}
