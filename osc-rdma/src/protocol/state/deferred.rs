//! A target's replies, signals and unlocks: at once, or deferred until its device has applied what came before.

use super::{context::Context, peer::Completion};
use crate::{
    control::Signal,
    error::DeviceError,
    memory::device::Submission,
    wire::{Record, Refusal, Reply},
};

impl Context<'_> {
    /// Carries a completion out now, or once the device has applied what came before it.
    pub(crate) fn complete(&mut self, completion: Completion) {
        if !self.peer.has_deferred() && !matches!(completion, Completion::Applying { .. }) {
            return self.complete_now(completion);
        }
        if !self.peer.has_deferred() {
            // The operands wait in this process, so the peer must not be free to send ever more.
            self.endpoint.state.hold_credit();
            self.schedule();
        }
        self.peer.deferred.push_back(completion);
    }

    #[inline]
    pub(crate) fn reply_flushed(&mut self) {
        if self.peer.has_deferred() {
            return self.complete(Completion::Reply(Reply::Flushed, Vec::new()));
        }
        self.select_window();
        self.endpoint.append(Record::Reply(Reply::Flushed));
    }

    #[cold]
    pub(crate) fn refuse(&mut self, fetches: bool, refusal: Refusal) {
        self.complete(Completion::Reply(Reply::Refused { fetches, refusal }, Vec::new()));
    }

    fn complete_now(&mut self, completion: Completion) {
        match completion {
            Completion::Applying { .. } => {
                unreachable!("`complete_deferred` turns it into replies and signals")
            }
            Completion::Reply(reply, payload) => self.append(Record::Reply(reply), &payload),
            Completion::Signal(signal) => {
                self.window.control.signals().raise(signal, self.peer.rank)
            }
            Completion::Unlock(scope, mode) => {
                self.window.control.lock(scope).release(mode, self.peer.rank)
            }
        }
    }

    /// Answers an operation on device memory if it is over, and returns whether it is.
    fn answer(
        &mut self,
        submission: &Result<Submission, DeviceError>,
        fetches: bool,
        notify: Option<u8>,
    ) -> bool {
        let outcome = match submission {
            Ok(submission) => match self.device().outcome(submission) {
                Some(outcome) => outcome.map(|()| submission.fetched.as_ref()),
                None => return false,
            },
            Err(error) => Err(error.clone()),
        };
        match outcome {
            Ok(fetched) => {
                if let Some(span) = fetched.map(|fetched| fetched.span) {
                    // SAFETY: the submission keeps the memory, which the device has done with.
                    let data = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
                    self.append(Record::Reply(Reply::Data { len: data.len() as u32 }), data);
                }
                if let Some(counter) = notify {
                    self.complete_now(Completion::Signal(Signal::Notify { counter }));
                }
            }
            Err(error) => {
                tracing::info!(origin = self.peer.rank, "the device failed: {error}");
                let refused = Reply::Refused { fetches, refusal: Refusal::Device };
                self.append(Record::Reply(refused), &[]);
            }
        }
        true
    }

    /// Carries out the completions that the device no longer holds up. Returns whether there were any.
    pub(crate) fn complete_deferred(&mut self) -> bool {
        let waiting = self.peer.deferred.len();
        while let Some(completion) = self.peer.deferred.pop_front() {
            let Completion::Applying { ref submission, fetches, notify } = completion else {
                self.complete_now(completion);
                continue;
            };
            if !self.answer(submission, fetches, notify) {
                self.peer.deferred.push_front(completion);
                break;
            }
        }
        if waiting > 0 && !self.peer.has_deferred() {
            self.endpoint.release_credit();
            if self.window.has_many_peers() {
                self.peer.deferred.shrink_to_fit();
            }
        }
        self.peer.deferred.len() < waiting
    }
}
