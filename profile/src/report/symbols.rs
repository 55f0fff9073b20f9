//! Turns return addresses into functions and lines, from the program's files as they are now.

use std::{collections::BTreeMap, path::Path};

use addr2line::Loader;

use crate::format::{Object, Profile, Stack};

#[derive(Default)]
pub(super) struct Symbols {
    /// By path. `None` if the file is not the one that ran.
    objects: BTreeMap<String, Option<Loader>>,
    known: BTreeMap<(String, u64), String>,
}

impl Symbols {
    /// The frames up to `main`.
    pub(super) fn frames(&mut self, profile: &Profile, stack: &Stack) -> Vec<String> {
        let mut frames = Vec::new();
        for &(index, address) in stack {
            let Some(object) = profile.objects.get(index as usize) else { break };
            let open = || {
                (Object::at(Path::new(&object.path)) == *object)
                    .then(|| Loader::new(&object.path).ok())?
            };
            let loader = self.objects.entry(object.path.clone()).or_insert_with(open).as_ref();
            let describe = || describe(loader, object, address).replace(char::is_control, " ");
            let frame = self.known.entry((object.path.clone(), address)).or_insert_with(describe);
            // A tool's wrapper around the call is not its site.
            if !frame.starts_with("MPI_") {
                frames.push(frame.clone());
            }
            if frame.starts_with("main ") {
                break;
            }
        }
        frames
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = String> {
        let unusable = self.objects.iter().filter(|(_, loader)| loader.is_none());
        unusable.map(|(path, _)| {
            format!(
                "{path:?} is gone or has changed since the run, so its addresses have no names."
            )
        })
    }
}

fn describe(loader: Option<&Loader>, object: &Object, return_address: u64) -> String {
    let call = return_address.saturating_sub(1);
    let file_name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    let innermost = loader.and_then(|loader| loader.find_frames(call).ok()?.next().ok()?);
    let line = innermost.as_ref().and_then(|frame| {
        let location = frame.location.as_ref()?;
        Some(format!("{}:{}", file_name(location.file?), location.line?))
    });
    let function = innermost
        .as_ref()
        .and_then(|frame| Some(frame.function.as_ref()?.demangle().ok()?.into_owned()));
    let symbol =
        || Some(addr2line::demangle_auto(loader?.find_symbol(call)?.into(), None).into_owned());
    let place = line.unwrap_or_else(|| format!("{}+{return_address:#x}", file_name(&object.path)));
    function.or_else(symbol).map_or(place.clone(), |function| format!("{function} ({place})"))
}
