//! What a target lets others see of the operations that it has taken in: at once, or behind its device.

use super::{context::Context, peer_state::Effect};
use crate::{
    control::Signal,
    error::DeviceError,
    memory::device::Submission,
    wire::{Record, Refusal, Reply},
};

impl Context<'_> {
    /// Lets something show now, or once the device has applied what came before it.
    pub(crate) fn emit(&mut self, effect: Effect) {
        if !self.peer.has_effects() && !matches!(effect, Effect::Applying { .. }) {
            return self.show(effect);
        }
        if !self.peer.has_effects() {
            // The operands wait in this process, so the peer must not be free to send ever more.
            self.endpoint.state.hold_credit();
            self.schedule();
        }
        self.peer.effects.push_back(effect);
    }

    #[inline]
    pub(crate) fn reply_flushed(&mut self) {
        if self.peer.has_effects() {
            return self.emit(Effect::Reply(Reply::Flushed, Vec::new()));
        }
        self.select();
        self.endpoint.append(Record::Reply(Reply::Flushed));
    }

    #[cold]
    pub(crate) fn refuse(&mut self, fetches: bool, refusal: Refusal) {
        self.emit(Effect::Reply(Reply::Refused { fetches, refusal }, Vec::new()));
    }

    fn show(&mut self, effect: Effect) {
        match effect {
            Effect::Applying { .. } => unreachable!("`show_applied` turns it into other effects"),
            Effect::Reply(reply, payload) => self.append(Record::Reply(reply), &payload),
            Effect::Signal(signal) => self.window.control.signals().raise(signal, self.peer.rank),
            Effect::Unlock(scope, mode) => {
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
                    self.show(Effect::Signal(Signal::Notify { counter }));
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

    /// Shows the effects that the device no longer holds up. Returns whether there were any.
    pub(crate) fn show_applied(&mut self) -> bool {
        let waiting = self.peer.effects.len();
        while let Some(effect) = self.peer.effects.pop_front() {
            let Effect::Applying { ref submission, fetches, notify } = effect else {
                self.show(effect);
                continue;
            };
            if !self.answer(submission, fetches, notify) {
                self.peer.effects.push_front(effect);
                break;
            }
        }
        if waiting > 0 && !self.peer.has_effects() {
            self.endpoint.release_credit();
            if self.window.has_many_peers() {
                self.peer.effects.shrink_to_fit();
            }
        }
        self.peer.effects.len() < waiting
    }
}
