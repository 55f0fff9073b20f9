//! From the times of two protocols to the sizes at which RDMA should serve.

/// The most ranges that a parameter takes.
const MAX_RANGES: usize = 4;

/// A protocol takes over only where it is faster by this factor, so that noise makes no ranges.
const MARGIN: f64 = 1.04;

/// The microseconds that each protocol takes for one size.
pub struct Sample {
    pub size: usize,
    pub message: f64,
    pub rdma: f64,
}

/// The value of a parameter, from samples of rising size.
pub fn rdma_sizes(samples: &[Sample]) -> String {
    let margins = std::iter::successors(Some(MARGIN), |margin| Some(margin * MARGIN));
    let mut candidates = margins.map(|margin| bounds(samples, margin));
    let bounds = candidates.find(|bounds| bounds.len() <= 2 * MAX_RANGES).unwrap_or_default();
    match bounds[..] {
        [] => "none".into(),
        [0] => "all".into(),
        _ => {
            let end = |range: &[usize]| range.get(1).map_or(String::new(), usize::to_string);
            let ranges: Vec<_> =
                bounds.chunks(2).map(|range| format!("{}-{}", range[0], end(range))).collect();
            ranges.join(",")
        }
    }
}

/// The sizes at which RDMA starts and stops in turn.
fn bounds(samples: &[Sample], margin: f64) -> Vec<usize> {
    let is_clear = |sample: &&Sample| {
        sample.message.max(sample.rdma) > margin * sample.message.min(sample.rdma)
    };
    let (mut bounds, mut last) = (Vec::new(), None::<&Sample>);
    for sample in samples.iter().filter(is_clear) {
        if (sample.rdma < sample.message) == bounds.len().is_multiple_of(2) {
            bounds.push(last.map_or(0, |last| crossing(last, sample)));
        }
        last = Some(sample);
    }
    bounds
}

/// Where the two protocols are level, on logarithmic scales, between samples with different winners.
fn crossing(below: &Sample, above: &Sample) -> usize {
    let [first, second] = [below, above].map(|sample| (sample.message / sample.rdma).ln().abs());
    let growth = (above.size as f64 / below.size as f64).powf(first / (first + second));
    ((below.size as f64 * growth) as usize).clamp(below.size + 1, above.size)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For RDMA's times over those of messages, at 16, 64, 256 and so on bytes.
    fn sizes(ratios: &[f64]) -> String {
        let sample =
            |(index, &rdma): (usize, _)| Sample { size: 16 << (2 * index), message: 1.0, rdma };
        rdma_sizes(&ratios.iter().enumerate().map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn rdma_serves_where_it_clearly_wins() {
        assert_eq!(sizes(&[2.0, 2.0, 0.5, 0.5]), "128-");
        assert_eq!(sizes(&[0.5, 2.0, 0.5, 2.0]), "0-32,128-512");
        assert_eq!(sizes(&[1.01, 0.5, 1.02]), "all");
        assert_eq!(sizes(&[2.0, 0.99, 1.5, 0.98]), "none");
    }

    #[test]
    fn the_smallest_gains_go_when_there_are_too_many_ranges() {
        let ratios = [2.0, 0.5, 2.0, 0.9, 2.0, 0.5, 2.0, 0.5, 2.0, 0.5];
        assert_eq!(sizes(&ratios), "32-128,8192-32768,131072-524288,2097152-");
    }
}
