//! The ratio of two times over several rounds, with its interval.

/// The least chance that an interval holds the true median.
const CONFIDENCE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    /// The median of the rounds' ratios. The machine drifts, so only times of one round are divided.
    pub median: f64,
    /// By the sign test, which assumes nothing of the noise. It takes five rounds.
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    /// Over the rounds that both have run, if any.
    pub fn of(dividends: &[f64], divisors: &[f64]) -> Option<Self> {
        let ratios = dividends.iter().zip(divisors).map(|(dividend, divisor)| dividend / divisor);
        let mut ratios: Vec<_> = ratios.filter(|ratio| ratio.is_finite()).collect();
        ratios.sort_by(f64::total_cmp);
        let rounds = ratios.len();
        // The chance that exactly `outside` rounds fall below the median, and that at most so many do.
        let (mut exactly, mut at_most) = (0.5_f64.powi(rounds as i32), 0.0);
        let is_sure = |&outside: &usize| {
            at_most += exactly;
            exactly *= (rounds - outside) as f64 / (outside + 1) as f64;
            1.0 - 2.0 * at_most >= CONFIDENCE
        };
        let outside = (0..rounds).take_while(is_sure).last();
        let interval = outside.map(|outside| [ratios[outside], ratios[rounds - 1 - outside]]);
        Some(Self { median: median(&ratios)?, interval })
    }

    /// Whether the whole interval is under 1.
    pub fn is_loss(self) -> bool {
        self.interval.is_some_and(|[_, high]| high < 1.0)
    }

    pub fn is_win(self) -> bool {
        self.interval.is_some_and(|[low, _]| low > 1.0)
    }
}

pub fn median(values: &[f64]) -> Option<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_leaves_out_as_many_rounds_as_chance_allows() {
        let interval = |rounds: u8| {
            let times: Vec<_> = (1..=rounds).map(f64::from).collect();
            Ratio::of(&times, &[1.0; 20]).unwrap().interval
        };
        let expected =
            [None, Some([1.0, 5.0]), Some([1.0, 7.0]), Some([2.0, 7.0]), Some([6.0, 15.0])];
        assert_eq!([4, 5, 7, 8, 20].map(interval), expected);
    }

    #[test]
    fn neither_drift_nor_one_bad_round_decides() {
        let ours = [1.0, 3.0, 1.0, 3.0, 1.0, 3.0, 1.0, 9.0];
        let ratio = Ratio::of(&[2.0, 6.0, 2.0, 6.0, 2.0, 6.0, 2.0, 6.0], &ours).unwrap();
        assert!(ratio.median == 2.0 && ratio.is_win() && !ratio.is_loss());
        let unclear = Ratio::of(&[2.0; 8], &ours).unwrap();
        assert!(!unclear.is_win() && !unclear.is_loss());
    }
}
