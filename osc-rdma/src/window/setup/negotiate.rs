//! Agreeing on the way in which all ranks open a BTL.

use std::borrow::Cow;

use super::{
    modex::digest,
    round::{Failure, agree, agreed_failure, exchange, gather},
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

/// The best offer of a driver that all ranks have and can open.
///
/// Only the modex can say whether it `is_settled`, since another thread may have opened the driver after
/// ours was sent.
pub(super) fn choose<'a>(
    engine: &Engine,
    ranks: &dyn Collective,
    is_settled: bool,
    driver: &'a Candidate,
) -> Result<Cow<'a, str>> {
    if let Some(choice) = driver.choice().filter(|_| is_settled) {
        return Ok(choice.into());
    }
    let Offers { usable, refused } = driver.offers();
    let common = common_offers(ranks, &usable)?;
    let mut failures = Vec::new();
    for offer in common {
        let failure = |cause| {
            Failure::new(ErrorClass::Win, format!("{}: cannot open {offer}: {cause}", driver.name))
        };
        match agree(ranks, driver.try_offer(&offer).map_err(failure)) {
            Ok(opened) => {
                if !failures.is_empty() && ranks.rank() == 0 {
                    let failures = failures.join("; ");
                    engine.pool.runtime().warn(&format!(
                        "{failures}; all ranks are trying the next provider, {offer}"
                    ));
                }
                // A failure here shows when the window asks for the interface, where all ranks hear of it.
                _ = opened.map(|btl| driver.choose(&engine.pool.assign(false), &offer, btl));
                return Ok(offer.into());
            }
            Err(Error::Setup { cause, .. }) => failures.push(cause),
            Err(other) => return Err(other),
        }
    }
    if !failures.is_empty() {
        return Err(agreed_failure(ErrorClass::Win, failures.join("; ")));
    }

    let offers = gather(ranks, USUAL_OFFERS_LEN, Ok(&encode(&usable)))?;
    let refusals = gather(ranks, 0, Ok(&encode(&refused)))?;
    // The first rank, and the first that tells another story.
    let other = (1..ranks.size()).find(|&rank| offers.of(rank) != offers.of(0));
    let account = |rank: usize| {
        let list = |said| match decode(said) {
            items if items.is_empty() => "nothing".into(),
            items => items.join(", "),
        };
        let (offers, refusals) = (list(offers.of(rank)), list(refusals.of(rank)));
        format!("rank {rank} can use {offers} and refused {refusals}")
    };
    let accounts: Vec<_> = [0].into_iter().chain(other).map(account).collect();
    let cause =
        format!("{} has no provider that all ranks can use: {}", driver.name, accounts.join("; "));
    Err(agreed_failure(ErrorClass::Win, cause))
}

/// The offers that all ranks have, in rank 0's order. The lists travel only if they differ.
fn common_offers(ranks: &dyn Collective, mine: &[String]) -> Result<Vec<String>> {
    let ((), digests) = exchange(ranks, 8, Ok(((), digest(mine).to_le_bytes().into())))?;
    if digests.is_uniform() {
        return Ok(mine.into());
    }
    let all = gather(ranks, USUAL_OFFERS_LEN, Ok(&encode(mine)))?;
    let mut common = decode(all.of(0));
    for offers in (1..ranks.size()).map(|rank| decode(all.of(rank))) {
        common.retain(|offer| offers.contains(offer));
    }
    Ok(common)
}

fn encode(texts: &[String]) -> Vec<u8> {
    let mut bytes = Vec::new();
    texts.iter().for_each(|text| bytes.blob(text.as_bytes()));
    bytes
}

fn decode(said: &[u8]) -> Vec<String> {
    let mut reader = Reader(said);
    std::iter::from_fn(|| reader.text()).collect()
}
