//! Makes a provider lock its own buffers before windows can take all the memory that may be locked.
//!
//! `ofi_rxm` registers them with its first connection and its first send. If that fails, it asks for a
//! retry for ever. So under a limit, a rail sends an empty message to itself as it opens.

use std::{
    ptr,
    time::{Duration, Instant},
};

use nix::errno::Errno;
use osc_rdma::{btl::BtlError, memory::Span};

use super::{Context, Descriptor, Local, Rail, Request};

/// How long the connection to itself may take.
const PATIENCE: Duration = Duration::from_secs(30);

impl Rail {
    /// Sends the message, which the first receive will get. No other operation may be under way.
    pub fn warmed_up(mut self) -> Result<Self, BtlError> {
        let itself = self.insert(&self.name()?)?;
        let (context, start) = (Context::new(0), Instant::now());
        let local =
            Local { span: Span::new(ptr::dangling_mut(), 0), descriptor: Descriptor::UNREGISTERED };
        let (mut is_posted, mut outcome) = (false, None);
        let cause = loop {
            if !is_posted {
                Errno::clear();
                // SAFETY: the operand is empty, and the context outlives the send or else the rail.
                match unsafe { self.post(Request::Send, local, itself, &context) } {
                    Ok(false) if Errno::last() == Errno::ENOMEM => {
                        break Errno::ENOMEM.desc().into();
                    }
                    Ok(posted) => is_posted = posted,
                    Err(fault) => break fault.text,
                }
            }
            self.poll(|completion| outcome = Some(completion.outcome));
            match outcome.take() {
                Some(Ok(_)) => return Ok(self),
                Some(Err(fault)) => break fault.text,
                None if start.elapsed() > PATIENCE => break "it does not answer".into(),
                None => {}
            }
        };
        drop(self);
        Err(BtlError::Unregistered(format!(
            "the provider cannot send (is `ulimit -l` too low for its buffers?): {cause}"
        )))
    }
}
