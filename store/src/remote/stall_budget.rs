//! How long a remote may keep a run waiting. A timeout for each request would be paid again for
//! every step, so there is one budget: it drains while any request is late, and refills as data moves.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BUDGET: Duration = Duration::from_secs(8);
/// A request is late after this.
pub(super) const PROMPT: Duration = Duration::from_millis(500);
/// A link that moves this many bytes a second is slow, but alive.
const SLOWEST: f64 = 100e3;
/// How much a prompt answer refills the budget, so that rare slow ones never add up.
const REWARD: Duration = Duration::from_millis(50);

pub(super) struct StallBudget(Mutex<Account>);

struct Account {
    left: Duration,
    /// The time up to which waiting is paid for, so that concurrent late requests are charged once.
    charged_until: Instant,
}

impl Default for StallBudget {
    fn default() -> Self {
        Self(Mutex::new(Account { left: BUDGET, charged_until: Instant::now() }))
    }
}

impl StallBudget {
    pub(super) fn is_spent(&self) -> bool {
        self.0.lock().left.is_zero()
    }

    /// Drains the budget if a request is past `due`. Its first `PROMPT` of waiting then counts too.
    pub(super) fn charge(&self, due: Instant) {
        // A longer gap between two charges means that this process was stopped or asleep.
        const MAX_CHARGE: Duration = Duration::from_secs(1);
        let (mut account, now) = (self.0.lock(), Instant::now());
        if now > due {
            let unpaid = now - account.charged_until.max(due - PROMPT).min(now);
            account.left = account.left.saturating_sub(unpaid.min(MAX_CHARGE));
            account.charged_until = now;
        }
    }

    pub(super) fn note_bytes(&self, bytes: usize) {
        self.refill(Duration::from_secs_f64(bytes as f64 / SLOWEST));
    }

    pub(super) fn note_prompt_answer(&self) {
        self.refill(REWARD);
    }

    fn refill(&self, earned: Duration) {
        let mut account = self.0.lock();
        if !account.left.is_zero() {
            account.left = (account.left + earned).min(BUDGET);
        }
    }
}
