//! Agreeing on the way in which all ranks open a BTL.

use super::{
    modex::RankInfo,
    round::{Failure, agree, agreed_failure, gather},
};
use crate::{
    btl::Offers,
    drivers::Candidate,
    engine::Engine,
    error::{Error, ErrorClass, Result},
    platform::Collective,
    wire::{Reader, Writer},
};

/// Room for the names of about ten providers.
const USUAL_OFFERS_LEN: usize = 122;

/// The best offer of the `index`-th driver that all ranks have and can open.
pub(super) fn choose(
    engine: &Engine,
    ranks: &dyn Collective,
    infos: &[RankInfo],
    index: usize,
    driver: &Candidate,
) -> Result<String> {
    // Decided by the modex alone, since another thread may have opened the driver after ours was sent.
    let is_settled = infos
        .iter()
        .all(|info| info.choices[index] != 0 && info.choices[index] == infos[0].choices[index]);
    if let Some(choice) = driver.choice().filter(|_| is_settled) {
        return Ok(choice.into());
    }
    let Offers { usable, refused } = driver.offers();
    let all = gather(ranks, USUAL_OFFERS_LEN, Ok(encode(&usable)), decode)?;
    let common = all[0].iter().filter(|offer| all.iter().all(|offers| offers.contains(offer)));
    let mut failures = Vec::new();
    for offer in common {
        let failure = |cause| {
            Failure::new(ErrorClass::Win, format!("{}: cannot open {offer}: {cause}", driver.name))
        };
        match agree(ranks, driver.try_offer(offer).map_err(failure)) {
            Ok(opened) => {
                if !failures.is_empty() && ranks.rank() == 0 {
                    let failures = failures.join("; ");
                    engine.pool.runtime().warn(&format!(
                        "{failures}; all ranks are trying the next provider, {offer}"
                    ));
                }
                // A failure here shows when the window asks for the interface, where all ranks hear of it.
                _ = opened.map(|btl| driver.choose(&engine.pool.assign(false), offer, btl));
                return Ok(offer.clone());
            }
            Err(Error::Setup { cause, .. }) => failures.push(cause),
            Err(other) => return Err(other),
        }
    }
    if !failures.is_empty() {
        return Err(agreed_failure(ErrorClass::Win, failures.join("; ")));
    }

    let refusals = gather(ranks, 0, Ok(encode(&refused)), decode)?;
    // The first rank, and the first that tells another story.
    let other = (1..all.len()).find(|&rank| all[rank] != all[0]);
    let account = |rank: usize| {
        let list =
            |items: &[String]| if items.is_empty() { "nothing".into() } else { items.join(", ") };
        format!("rank {rank} can use {} and refused {}", list(&all[rank]), list(&refusals[rank]))
    };
    let accounts: Vec<_> = [0].into_iter().chain(other).map(account).collect();
    let cause =
        format!("{} has no provider that all ranks can use: {}", driver.name, accounts.join("; "));
    Err(agreed_failure(ErrorClass::Win, cause))
}

fn encode(texts: &[String]) -> Vec<u8> {
    let mut bytes = Vec::new();
    texts.iter().for_each(|text| bytes.blob(text.as_bytes()));
    bytes
}

fn decode(reader: &mut Reader<'_>) -> Option<Vec<String>> {
    let texts = std::iter::from_fn(|| reader.text()).collect();
    reader.0.is_empty().then_some(texts)
}
