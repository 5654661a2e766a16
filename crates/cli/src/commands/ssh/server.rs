//! The SSH server. Its one client is the process that started it, so it asks for no credential.

use std::sync::Arc;

use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, ChannelOpenFailure, Pty};

use super::channels;
use crate::job::Job;

const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

pub async fn serve(pod: Job) -> anyhow::Result<()> {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&rand::random()));
    let mut config = Config::default();
    config.keys = vec![key];
    config.inactivity_timeout = None;
    let transport = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
    let session = russh::server::run_stream(Arc::new(config), transport, Server { pod }).await?;
    // A client may hang up without a word, and reports any other failure itself.
    let _ = session.await;
    Ok(())
}

struct Server {
    pod: Job,
}

/// Each request is also delivered to its channel, which acts on it. Here it is only answered.
impl Handler for Server {
    type Error = anyhow::Error;

    async fn auth_none(&mut self, _user: &str) -> anyhow::Result<Auth> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        reply.accept().await;
        tokio::spawn(channels::serve_session(self.pod.clone(), channel));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _origin: &str,
        _origin_port: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        match u16::try_from(port) {
            Ok(port) if LOOPBACK_NAMES.contains(&host) => {
                drop(tokio::spawn(channels::serve_port(self.pod.clone(), port, channel, reply)))
            }
            _ => reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await,
        }
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _term: &str,
        _columns: u32,
        _rows: u32,
        _width: u32,
        _height: u32,
        _modes: &[(Pty, u32)],
        session: &mut Session,
    ) -> anyhow::Result<()> {
        Ok(session.channel_success(channel)?)
    }

    async fn shell_request(
        &mut self,
        channel: ChannelId,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        Ok(session.channel_success(channel)?)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _command: &[u8],
        session: &mut Session,
    ) -> anyhow::Result<()> {
        Ok(session.channel_success(channel)?)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        Ok(if name == "sftp" {
            session.channel_success(channel)
        } else {
            session.channel_failure(channel)
        }?)
    }
}
