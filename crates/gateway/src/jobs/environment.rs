//! Which of a submitter's variables go along.

use berth_api::RunRequest;
use berth_model::error::FieldError;
use berth_model::inputs::{Environment, without_job_links};
use berth_model::limits;

/// Berth's own settings, and what belongs to the submitter's login, desktop, machine or scheduler.
const LEFT_BEHIND_PREFIXES: [&str; 10] = [
    "BERTH_",
    "POD_",
    "PET_",
    "TORCHELASTIC_",
    "SLURM_",
    "SSH_",
    "XDG_SESSION_",
    "DBUS_",
    "TMUX",
    "VSCODE_",
];

/// As above, and what the submitter has as a job itself: its cards, its rank and its cap.
const LEFT_BEHIND: &str = "_ HOME USER LOGNAME MAIL PWD OLDPWD SHLVL HOST HOSTNAME TMPDIR DISPLAY WAYLAND_DISPLAY
    XAUTHORITY XDG_RUNTIME_DIR KRB5CCNAME STY COLUMNS LINES LD_PRELOAD
    CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    RANK NODE_RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE NNODES MASTER_ADDR MASTER_PORT NCCL_HOSTID
    NODE_NAME JOB_COMPLETION_INDEX";

fn is_settable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
}

/// Takes the unseen variables out of `request`. A container inherits none, since its image has its own.
pub fn take_environment(request: &mut RunRequest) -> Result<Environment, FieldError> {
    let named = std::mem::take(&mut request.private_env);
    if let Some((name, _)) = named.iter().find(|(name, value)| !is_settable(name, value)) {
        return Err(FieldError::new(
            "env",
            format!("{name:.100?} cannot be set: its name is empty or has '=', or it holds a NUL"),
        ));
    }
    let mut inherited = std::mem::take(&mut request.inherited_env);
    inherited.retain(|name, value| {
        let is_left_behind = LEFT_BEHIND_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || LEFT_BEHIND.split_whitespace().any(|other| other == name);
        request.image.is_none() && is_settable(name, value) && !is_left_behind
    });
    if let Some(path) = inherited.get_mut("PATH") {
        *path = without_job_links(path);
    }
    let size: usize =
        inherited.iter().chain(&named).map(|(name, value)| name.len() + value.len()).sum();
    if size > limits::DATA_BYTES {
        let cause = format!(
            "the variables hold more than {} MiB; unset some, or export none",
            limits::DATA_BYTES >> 20
        );
        return Err(FieldError::new("env", cause));
    }
    Ok(Environment { inherited, named })
}
