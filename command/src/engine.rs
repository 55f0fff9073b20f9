//! What the engine answers, if this process has loaded it by either route.

#![cfg_attr(not(feature = "engine"), expect(dead_code, reason = "`bench` asks only for the path"))]

use std::ffi::{CStr, c_char, c_int};

use rsrdma_abi::{Symbols, Win};
use serde::{Deserialize, Serialize};

/// A line of the table from which the engine chooses how to reach a peer.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Rule {
    pub operations: String,
    pub sizes: String,
    pub protocol: String,
}

/// The library that holds the engine.
#[derive(Clone, Copy)]
pub struct Engine(Symbols);

impl Engine {
    pub fn loaded() -> Option<Self> {
        [c"librsrdma.so", c"mca_osc_rsrdma.so"].into_iter().find_map(Symbols::of_loaded).map(Self)
    }

    /// The name of the path to `target`, unless other code serves the window.
    ///
    /// # Safety
    /// The window must be live.
    pub unsafe fn path(self, window: Win, target: c_int) -> Option<String> {
        // SAFETY: the caller's promise.
        unsafe { self.ask("rsrdma_win_path", window, target) }
    }

    /// That path's table.
    ///
    /// # Safety
    /// The window must be live.
    pub unsafe fn protocols(self, window: Win, target: c_int) -> Vec<Rule> {
        let rule = |line: &str| {
            let mut cells = line.split('\t').map(String::from);
            Some(Rule { operations: cells.next()?, sizes: cells.next()?, protocol: cells.next()? })
        };
        // SAFETY: the caller's promise.
        let table = unsafe { self.ask("rsrdma_win_protocols", window, target) };
        table.unwrap_or_default().lines().filter_map(rule).collect()
    }

    /// What it finds on this host, as lines of a key, a tab and a value.
    pub fn survey(self) -> String {
        // SAFETY: the function has this type.
        let survey =
            unsafe { self.0.function::<extern "C" fn() -> *const c_char>("rsrdma_survey") };
        // SAFETY: its answer is never freed.
        survey.ok().and_then(|survey| unsafe { copy(survey()) }).unwrap_or_default()
    }

    /// # Safety
    /// The window must be live, and `function` must take it and a rank.
    unsafe fn ask(self, function: &str, window: Win, target: c_int) -> Option<String> {
        type Question = unsafe extern "C" fn(Win, c_int) -> *const c_char;
        // SAFETY: the caller's promise, and an answer is never freed.
        unsafe { copy(self.0.function::<Question>(function).ok()?(window, target)) }
    }
}

/// # Safety
/// `text` must be null or a string.
pub unsafe fn copy(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}
