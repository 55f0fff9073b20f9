//! Agreeing on the way in which all ranks open a BTL.

use super::{
    hello::Hello,
    round::{agreed_failure, gather},
};
use crate::{
    Collective, ErrorClass, Result,
    btl::Offers,
    engine::Candidate,
    wire::{Reader, Sink},
};

/// The best offer that all ranks have for the `index`-th driver.
pub(super) fn choose(
    ranks: &dyn Collective,
    hellos: &[Hello],
    index: usize,
    driver: &Candidate,
) -> Result<String> {
    // Decided by the hellos alone, since another thread may have opened the driver after ours was sent.
    let is_settled = hellos
        .iter()
        .all(|hello| hello.choices[index] != 0 && hello.choices[index] == hellos[0].choices[index]);
    if let Some(choice) = driver.choice().filter(|_| is_settled) {
        return Ok(choice.into());
    }
    let Offers { usable, refused } = driver.offers();
    let all = gather(ranks, 122, Ok(encode(&usable)), decode)?;
    if let Some(common) =
        all[0].iter().find(|offer| all.iter().all(|offers| offers.contains(offer)))
    {
        return Ok(common.clone());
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
