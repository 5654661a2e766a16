//! Messages in both directions, in order and each once, over connections that may break.
//!
//! A gateway may die at any moment, and a step must not. So each end keeps what the other has not
//! acknowledged, and sends it again on the next connection. A frame is its length, its kind and its body.

use std::collections::VecDeque;
use std::future::pending;
use std::io;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

/// Past this, a sender waits: during a long outage, so does a task that prints.
const UNACKNOWLEDGED_BYTES_MAX: usize = 8 << 20;
const FRAME_BYTES_MAX: u32 = 16 << 20;
const MESSAGES_QUEUED: usize = 16;

const HELLO: u8 = 0;
/// Its body is how many messages have arrived.
const ACKNOWLEDGE: u8 = 1;
/// Its body is a line of JSON, and then data.
const MESSAGE: u8 = 2;
const BYE: u8 = 3;

fn frame(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    [&[&(length as u32).to_be_bytes()[..], &[kind]], parts].concat().concat()
}

fn json_frame(kind: u8, message: &impl Serialize, data: &[u8]) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("a message has only string keys");
    frame(kind, &[&json, b"\n", data])
}

async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let length = reader.read_u32().await?;
    if length > FRAME_BYTES_MAX {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let kind = reader.read_u8().await?;
    let mut body = vec![0; length as usize];
    reader.read_exact(&mut body).await?;
    Ok((kind, body))
}

pub async fn write_hello(
    writer: &mut (impl AsyncWrite + Unpin),
    hello: &impl Serialize,
) -> io::Result<()> {
    writer.write_all(&json_frame(HELLO, hello, &[])).await
}

pub async fn read_hello<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_frame(reader).await?.1)?)
}

/// Tells the other end that its session is over.
pub async fn refuse(mut connection: impl AsyncRead + AsyncWrite + Unpin) {
    if connection.write_all(&frame(BYE, &[])).await.is_ok() {
        let _ = read_frame(&mut connection).await;
    }
}

/// The session ends, in order, once every clone has been dropped.
pub struct Sender<T>(mpsc::Sender<Vec<u8>>, PhantomData<T>);

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Serialize> Sender<T> {
    /// Does nothing once the session has ended, which the receiver notices.
    pub async fn send(&self, message: &T) {
        self.send_with(message, &[]).await;
    }

    pub async fn send_with(&self, message: &T, data: &[u8]) {
        let _ = self.0.send(json_frame(MESSAGE, message, data)).await;
    }
}

pub struct Receiver<T>(mpsc::Receiver<Vec<u8>>, PhantomData<T>);

impl<T: DeserializeOwned> Receiver<T> {
    /// A message and its data. `None` once the session has ended. Safe to cancel.
    pub async fn next(&mut self) -> Option<(T, Vec<u8>)> {
        let mut body = self.0.recv().await?;
        let data = body.split_off(body.iter().position(|byte| *byte == b'\n')? + 1);
        Some((serde_json::from_slice(&body).ok()?, data))
    }
}

/// The frames that have been taken for sending, and may not have arrived.
#[derive(Default)]
struct Unacknowledged {
    frames: VecDeque<Vec<u8>>,
    bytes: usize,
    /// How many came before them.
    first: u64,
}

impl Unacknowledged {
    fn acknowledge(&mut self, count: u64) {
        while self.first < count
            && let Some(frame) = self.frames.pop_front()
        {
            self.bytes -= frame.len();
            self.first += 1;
        }
    }
}

/// One end of a link, which outlasts its connections.
pub struct Session {
    outgoing: mpsc::Receiver<Vec<u8>>,
    unacknowledged: Unacknowledged,
    incoming: mpsc::Sender<Vec<u8>>,
    received: watch::Sender<u64>,
    pub has_met: bool,
}

pub fn new<S, R>() -> (Session, Sender<S>, Receiver<R>) {
    let (sender, outgoing) = mpsc::channel(MESSAGES_QUEUED);
    let (incoming, receiver) = mpsc::channel(MESSAGES_QUEUED);
    let session = Session {
        outgoing,
        unacknowledged: Unacknowledged::default(),
        incoming,
        received: watch::Sender::new(0),
        has_met: false,
    };
    (session, Sender(sender, PhantomData), Receiver(receiver, PhantomData))
}

fn count_in(body: Vec<u8>) -> io::Result<u64> {
    body.try_into().map(u64::from_be_bytes).or(Err(io::ErrorKind::InvalidData.into()))
}

impl Session {
    /// Returns once either end has ended the session, or fails if the connection breaks. Safe to cancel.
    pub async fn run(&mut self, connection: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let Self { outgoing, unacknowledged, incoming, received, has_met } = self;
        let (reader, mut writer) = tokio::io::split(connection);
        let mut reader = tokio::io::BufReader::new(reader);
        let acknowledgement = |count: u64| frame(ACKNOWLEDGE, &[&count.to_be_bytes()]);
        let mut arrivals = received.subscribe();
        let count = *arrivals.borrow();
        writer.write_all(&acknowledgement(count)).await?;
        let acknowledged = match read_frame(&mut reader).await? {
            (ACKNOWLEDGE, body) => watch::Sender::new(count_in(body)?),
            _ => return Ok(()),
        };
        *has_met = true;
        let has_said_bye = std::cell::Cell::new(false);

        let reading = async {
            loop {
                match read_frame(&mut reader).await {
                    Ok((ACKNOWLEDGE, body)) => drop(acknowledged.send_replace(count_in(body)?)),
                    Ok((MESSAGE, body)) => {
                        let _ = incoming.send(body).await;
                        received.send_modify(|count| *count += 1);
                    }
                    Err(error) if !has_said_bye.get() => return Err(error),
                    _ => return Ok(()),
                }
            }
        };
        let writing = async {
            let mut acknowledgements = acknowledged.subscribe();
            unacknowledged.acknowledge(*acknowledgements.borrow());
            for frame in &unacknowledged.frames {
                writer.write_all(frame).await?;
            }
            let mut is_open = true;
            while is_open || !unacknowledged.frames.is_empty() {
                tokio::select! {
                    _ = arrivals.changed() => {
                        let count = *arrivals.borrow_and_update();
                        writer.write_all(&acknowledgement(count)).await?;
                    }
                    _ = acknowledgements.changed() => unacknowledged.acknowledge(*acknowledgements.borrow_and_update()),
                    next = outgoing.recv(), if is_open && unacknowledged.bytes < UNACKNOWLEDGED_BYTES_MAX => match next {
                        Some(frame) => {
                            unacknowledged.bytes += frame.len();
                            writer.write_all(unacknowledged.frames.push_back_mut(frame)).await?;
                        }
                        None => is_open = false,
                    },
                }
            }
            has_said_bye.set(true);
            writer.write_all(&frame(BYE, &[])).await
        };
        // What is still on its way is read even after a write has failed.
        tokio::select! {
            result = reading => result,
            never = async { let _ = writing.await; pending().await } => never,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each connection passes on only its first `cut` bytes in each direction.
    #[tokio::test]
    async fn every_message_arrives_once_and_in_order_wherever_connections_break() {
        for first_cut in 1..200 {
            let (mut near, near_sender, mut near_receiver) = new::<u32, u32>();
            let (mut far, far_sender, mut far_receiver) = new::<u32, u32>();
            let connecting = async {
                for cut in (first_cut..).step_by(37) {
                    let (near_end, left) = tokio::io::duplex(64);
                    let (far_end, right) = tokio::io::duplex(64);
                    let relay = async move {
                        let (from_left, mut to_left) = tokio::io::split(left);
                        let (from_right, mut to_right) = tokio::io::split(right);
                        let mut from_left = from_left.take(cut);
                        let mut from_right = from_right.take(cut);
                        tokio::select! {
                            _ = tokio::io::copy(&mut from_left, &mut to_right) => {}
                            _ = tokio::io::copy(&mut from_right, &mut to_left) => {}
                        }
                    };
                    let _ = tokio::join!(near.run(near_end), far.run(far_end), relay);
                }
            };
            let exchange = async |sender: &Sender<u32>, receiver: &mut Receiver<u32>| {
                let sending = async {
                    for number in 0..50 {
                        sender.send_with(&number, &[b'\n', number as u8]).await;
                    }
                };
                let receiving = async {
                    for number in 0..50 {
                        assert_eq!(
                            receiver.next().await,
                            Some((number, vec![b'\n', number as u8]))
                        );
                    }
                };
                tokio::join!(sending, receiving);
            };
            let both = async {
                tokio::join!(
                    exchange(&near_sender, &mut near_receiver),
                    exchange(&far_sender, &mut far_receiver)
                )
            };
            tokio::select! {
                _ = both => {}
                () = connecting => unreachable!(),
            }
        }
    }
}
