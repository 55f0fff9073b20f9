//! Keeps a thread's locks in the order in which it asked for them, in one window or several.
//!
//! A lock on another host is *lazy*: `Win_lock` returns before it is granted. Programs that all lock in one
//! order expect no deadlock, so the thread's next lock first waits for that grant.

use std::thread::ThreadId;

use super::{Dialogue, Exchange, site::ConversationId};

/// Who has asked for a lock: a thread, or the process where its threads take turns.
pub(crate) type Caller = Option<ThreadId>;

/// At most one for each caller.
#[derive(Default)]
pub(super) struct LazyLocks(Vec<(Caller, ConversationId)>);

impl LazyLocks {
    fn of(&self, caller: Caller) -> Option<ConversationId> {
        self.0.iter().find(|(owner, _)| *owner == caller).map(|&(_, id)| id)
    }

    pub(super) fn forget(&mut self, conversation: ConversationId) {
        self.0.retain(|&(_, id)| id != conversation);
    }
}

impl Dialogue<'_> {
    /// Notes that `caller` goes on without the lock that it has asked for.
    pub(crate) fn note_lazy_lock(&mut self, caller: Caller) {
        self.agenda.lazy_locks.0.push((caller, self.conversation.id));
    }
}

impl Exchange {
    pub(crate) fn has_lazy_locks(&self) -> bool {
        !self.agenda.lazy_locks.0.is_empty()
    }

    /// The rank whose grant `caller` still lacks, if any. An answer is then on its way.
    pub(crate) fn awaited_grant(&mut self, caller: Caller) -> Option<usize> {
        let id = self.agenda.lazy_locks.of(caller)?;
        let mut dialogue = self.resume(id);
        if dialogue.site.failure.is_none() && !dialogue.confirm_admission() {
            return Some(dialogue.conversation.rank);
        }
        self.agenda.lazy_locks.forget(id);
        None
    }
}
