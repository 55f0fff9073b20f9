//! Names call sites, and windows by where they were made.

use std::collections::BTreeSet;

use rsrdma_source::Namer;

use crate::format::{Profile, Stack};

/// No place is described by more frames.
const MOST_FRAMES: usize = 3;

/// What one of [`Profile::windows`] goes by.
pub(super) struct WindowName {
    /// The program's name for it, or else where it was made.
    pub label: String,
    /// Where it was made, in any case.
    pub place: Option<String>,
}

/// The user's frames, up to the main program.
pub(super) fn frames(namer: &mut Namer, profile: &Profile, stack: &Stack) -> Vec<String> {
    namer.name_stack(profile.locate(stack)).iter().map(ToString::to_string).collect()
}

/// The first few of them in words.
pub(super) fn describe(frames: &[String]) -> Option<String> {
    (!frames.is_empty()).then(|| frames[..frames.len().min(MOST_FRAMES)].join(", from "))
}

/// The windows of each rank. Where one function makes windows for several callers, their frames tell them apart.
pub(super) fn name_windows(namer: &mut Namer, profiles: &[Profile]) -> Vec<Vec<WindowName>> {
    let mut of_rank = |profile: &Profile| {
        Vec::from_iter(profile.windows.iter().map(|windows| {
            let mut frames = frames(namer, profile, &windows.stack);
            frames.truncate(MOST_FRAMES);
            frames
        }))
    };
    let stacks: Vec<_> = profiles.iter().map(&mut of_rank).collect();
    let all: BTreeSet<&[String]> = stacks.iter().flatten().map(Vec::as_slice).collect();
    let place = |frames: &[String]| {
        let is_enough = |&count: &usize| {
            let start = &frames[..count];
            all.range(start..).take_while(|other| other.starts_with(start)).nth(1).is_none()
        };
        describe(&frames[..(1..frames.len()).find(is_enough).unwrap_or(frames.len())])
    };
    let name = |given: &str, place: Option<String>| {
        let label = match (given, &place) {
            ("", Some(place)) => format!("made in {place}"),
            ("", None) => "other windows".into(),
            (name, _) => format!("\"{}\"", name.replace(char::is_control, " ")),
        };
        WindowName { label, place }
    };
    let ranks = profiles.iter().zip(&stacks).map(|(profile, stacks)| {
        profile.windows.iter().zip(stacks).map(|(it, stack)| name(&it.name, place(stack))).collect()
    });
    ranks.collect()
}

/// What the reader should know about names that are missing.
pub(super) fn notes(namer: &Namer) -> impl Iterator<Item = String> {
    BTreeSet::from_iter(namer.unusable()).into_iter().map(|path| {
        format!("{path:?} is gone or has changed since the run, so its addresses have no names.")
    })
}
