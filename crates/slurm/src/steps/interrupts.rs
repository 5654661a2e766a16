//! The signals that ask a command to end.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interrupts([(i32, Signal); 3]);

impl Interrupts {
    pub fn listen() -> std::io::Result<Self> {
        let listen = |kind: SignalKind| signal(kind).map(|signal| (kind.as_raw_value(), signal));
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::hangup())?,
        ]))
    }

    /// Gives the signal's number.
    pub async fn next(&mut self) -> i32 {
        let [first, second, third] = &mut self.0;
        tokio::select! {
            _ = first.1.recv() => first.0,
            _ = second.1.recv() => second.0,
            _ = third.1.recv() => third.0,
        }
    }
}
