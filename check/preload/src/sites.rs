//! Numbers the program's calls and instructions.

use std::sync::{LazyLock, Mutex};

use rsrdma_check::Place;
use rsrdma_source::{Site, Stack};
use rustc_hash::FxHashMap;

use crate::{frames, lock};

/// How far to look for a line of the user's, from within libraries that have none.
const DEPTH: usize = 24;
/// After so many searches in vain, a site stands for itself.
const MOST_SEARCHES: u32 = 16;

/// How much a site tells the user, the most first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Standing {
    User,
    /// A line of an installed package or header.
    Installed,
    /// An address in a binary that has no lines.
    Binary,
    /// The C library, or a wrapper.
    System,
}

#[derive(Default)]
struct Sites {
    numbers: FxHashMap<(&'static str, Site), u32>,
    /// With the number of their uses.
    places: Vec<(Place, u64)>,
    /// With how often no better one was found further out.
    standings: FxHashMap<Site, (Standing, u32)>,
}

static SITES: LazyLock<Mutex<Sites>> = LazyLock::new(Mutex::default);

/// One use of a site.
#[derive(Clone, Copy)]
pub struct Use {
    pub site: u32,
    /// Whether it is among the first few, which are checked more closely.
    pub is_early: bool,
}

/// Naming may wait for the dynamic loader, so no lock is held meanwhile.
fn standing(site: Site) -> (Standing, u32) {
    if let Some(&known) = lock(&SITES).standings.get(&site) {
        return known;
    }
    let name = site.name();
    let is_in = |starts| {
        name.offset.as_ref().is_some_and(|(binary, _)| frames::is_named(binary.as_bytes(), starts))
    };
    let standing = match &name.line {
        _ if name.is_wrapper || is_in(&["libc.so", "ld-", "librsrdma."]) => Standing::System,
        None => Standing::Binary,
        Some((file, _)) if file.contains("-packages/") || file.starts_with("/usr/include/") => {
            Standing::Installed
        }
        Some(_) => Standing::User,
    };
    *lock(&SITES).standings.entry(site).or_insert((standing, 0))
}

/// Of a site and its callers, the innermost of those that tell the user most.
fn best(site: Site) -> Site {
    let (own, searches) = standing(site);
    if own == Standing::User || searches >= MOST_SEARCHES {
        return site;
    }
    let (mut best, stack) = ((own, site), Stack::capture(DEPTH));
    for &caller in stack.sites() {
        best = Some((standing(caller).0, caller)).filter(|other| other.0 < best.0).unwrap_or(best);
        if best.0 == Standing::User {
            break;
        }
    }
    if best.1 == site {
        lock(&SITES).standings.insert(site, (own, searches + 1));
    }
    best.1
}

fn number(call: &'static str, site: Site) -> Use {
    const EARLY_USES: u64 = 4;
    let known = lock(&SITES).numbers.get(&(call, site)).copied();
    let place = known.is_none().then(|| Place { call: call.into(), name: site.name() });
    let Sites { numbers, places, .. } = &mut *lock(&SITES);
    let number = known.unwrap_or_else(|| {
        *numbers.entry((call, site)).or_insert_with(|| {
            places.push((place.unwrap_or_default(), 0));
            places.len() as u32 - 1
        })
    });
    let uses = &mut places[number as usize].1;
    *uses += 1;
    Use { site: number, is_early: *uses <= EARLY_USES }
}

/// The program's call, of a function with this name, that the thread is in.
pub fn of_call(call: &'static str) -> Use {
    number(call, best(Site::capture()))
}

/// A `load` or a `store`, from the handler of its fault.
pub fn of_instruction(what: &'static str, address: usize) -> u32 {
    number(what, best(Site::at(address))).site
}

/// The name of a function, for as long as the process lives.
pub fn keep_name(call: &str) -> &'static str {
    let sites = lock(&SITES);
    sites
        .numbers
        .keys()
        .map(|&(known, _)| known)
        .find(|&known| known == call)
        .unwrap_or_else(|| String::leak(call.into()))
}

pub fn place(site: u32) -> Place {
    lock(&SITES).places[site as usize].0.clone()
}
