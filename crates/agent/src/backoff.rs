//! Exponential backoff, for everything that an agent retries.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    min: Duration,
    pub max: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(min: Duration, max: Duration) -> Self {
        Self { min, max, next: min }
    }

    /// Returns `min` at first, and then twice the previous delay, up to `max`.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.min(self.max);
        self.next = 2 * delay;
        delay
    }

    /// Between half and all of the next delay, so that the nodes do not all call a restarted server at once.
    pub fn next_delay_with_jitter(&mut self) -> Duration {
        self.next_delay().mul_f32(0.5 + fastrand::f32() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.min;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum_until_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([(); 5].map(|()| backoff.next_delay().as_secs()), [1, 2, 4, 5, 5]);
        assert!((2500..=5000).contains(&backoff.next_delay_with_jitter().as_millis()));
        backoff.reset();
        assert_eq!(backoff.next_delay().as_secs(), 1);
    }
}
