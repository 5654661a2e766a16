//! `berth device-stub`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use berth_devices::pb::plugin::{ContainerAllocateResponse, Device, NumaNode, TopologyInfo};
use berth_devices::{PluginServer, SOCKET};

use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Run a fake device plugin, for demos and tests
///
/// A container that gets its devices finds their ids in a variable named for the resource, such as
/// ACME_IO_FPGA. To change the devices or their health while it runs, edit the file of --devices-file.
/// It has a line for each: ID [Healthy|Unhealthy] [NUMA-NODE].
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth device-stub --resource acme.io/fpga --devices 4 --devices-file fpgas.txt &
  berth run --resource acme.io/fpga=2 -- printenv ACME_IO_FPGA
  sed -i 's/dev-0 Healthy/dev-0 Unhealthy/' fpgas.txt")]
pub struct DeviceStub {
    #[arg(long, value_name = "NAME", default_value = "example.com/device")]
    resource: String,
    /// How many to begin with, if there is no file yet
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(..=berth_model::limits::DEVICES_PER_PLUGIN as i64))]
    devices: u16,
    /// Read whenever it changes; written first if it is missing
    #[arg(long, value_name = "FILE")]
    devices_file: Option<PathBuf>,
    /// The agent's [default: that of a plain `berth up` if it runs, or else of a plain `berth serve agent`]
    #[arg(long, env = "BERTH_PLUGIN_DIR", value_name = "P")]
    plugin_dir: Option<PathBuf>,
}

fn parse(file: &Path, text: &str) -> anyhow::Result<Vec<Device>> {
    let device = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let id = words[0].to_owned();
        let health = words.get(1).copied().unwrap_or("Healthy").to_owned();
        let numa = words.get(2).map(|numa| numa.parse::<u16>()).transpose();
        match numa {
            Ok(numa)
                if words.len() <= 3
                    && berth_model::node_info::is_device_id(&id)
                    && ["Healthy", "Unhealthy"].contains(&&*health) =>
            {
                Ok(Device {
                    id,
                    health,
                    topology: numa
                        .map(|id| TopologyInfo { nodes: vec![NumaNode { id: id.into() }] }),
                })
            }
            _ => bail!("write ID [Healthy|Unhealthy] [NUMA-NODE]"),
        }
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    let lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    lines
        .map(|(line, number)| device(line).with_context(|| format!("{}:{number}", file.display())))
        .collect()
}

impl DeviceStub {
    pub fn run(self) -> anyhow::Result<()> {
        crate::current_thread_runtime()?.block_on(async {
            let shutdown = berth_runtime::shutdown_on_signal()?;
            shutdown.run_until_cancelled(self.serve()).await.transpose()?;
            Ok(())
        })
    }

    fn plugin_dir(&self) -> anyhow::Result<PathBuf> {
        let local = berth_devcluster::DataDir::new(None)
            .ok()
            .map(|dir| dir.plugin_dir())
            .filter(|dir| dir.join(SOCKET).exists());
        let standalone = || {
            berth_agent::default_state_dir().map(|state| berth_agent::default_plugin_dir(&state))
        };
        Ok(std::path::absolute(self.plugin_dir.clone().or(local).map_or_else(standalone, Ok)?)?)
    }

    async fn serve(&self) -> anyhow::Result<std::convert::Infallible> {
        let dir = self.plugin_dir()?;
        let file = self.devices_file.as_deref().unwrap_or(Path::new(""));
        let mut text: String =
            (0..self.devices).map(|number| format!("dev-{number} Healthy\n")).collect();
        if self.devices_file.is_some() {
            let made = if file.exists() { Ok(()) } else { std::fs::write(file, &text) };
            text = made
                .and_then(|()| std::fs::read_to_string(file))
                .with_context(|| file.display().to_string())?;
        }
        let mut stub = PluginServer::new(
            parse(file, &text)?,
            dir.join(format!("stub-{}.sock", hex::encode(rand::random::<[u8; 4]>()))),
        );
        let variable =
            self.resource.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        stub.on_allocate(move |ids| {
            Ok(ContainerAllocateResponse {
                envs: BTreeMap::from([(variable.clone(), ids.join(","))]),
                ..Default::default()
            })
        });

        let mut has_registered = false;
        let mut is_registered = false;
        let mut last_read = text.clone();
        loop {
            if !(is_registered && stub.has_socket()) {
                stub.start()?;
                let registered = stub.register(&dir.join(SOCKET), &self.resource).await;
                is_registered = registered.is_ok();
                match registered {
                    Ok(()) => output::note(format_args!(
                        "Registered {} in {}.",
                        self.resource,
                        dir.display()
                    )),
                    Err(why) if !has_registered => return Err(anyhow!(why)),
                    Err(_) => {}
                }
                has_registered = true;
            }
            // A change counts once two reads agree, since an editor may empty the file first.
            let current = std::fs::read_to_string(file).unwrap_or_else(|_| text.clone());
            let is_stable = current == last_read;
            last_read = current;
            if is_stable && last_read != text {
                text.clone_from(&last_read);
                match parse(file, &text) {
                    Ok(devices) => stub.update(devices),
                    Err(error) => output::note(format_args!(
                        "warning: {error:#}; the devices stay as they were"
                    )),
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
