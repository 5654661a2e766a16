//! Every setting. `docs/settings.md` is checked against this table.

pub const DEFAULT_LOGIN_SOCKET: &str = "/run/berth/socket";

pub struct Setting {
    pub key: &'static str,
    pub default: Option<&'static str>,
    pub help: &'static str,
    /// A secret is never printed, and has no flag, since any user can read a process's arguments.
    pub is_secret: bool,
}

const fn plain(key: &'static str, default: &'static str, help: &'static str) -> Setting {
    Setting { key, default: Some(default), help, is_secret: false }
}

const fn optional(key: &'static str, help: &'static str) -> Setting {
    Setting { key, default: None, help, is_secret: false }
}

const fn secret(key: &'static str, help: &'static str) -> Setting {
    Setting { key, default: None, help, is_secret: true }
}

pub const SETTINGS: &[Setting] = &[
    secret("database_url", "Postgres, as postgres://USER:PASSWORD@HOST:PORT/DATABASE"),
    optional("database_password_file", "A file with the password, in place of the URL's"),
    secret(
        "nats_url",
        "NATS, as nats://USER:PASSWORD@HOST:PORT; several, with commas, for a cluster",
    ),
    optional("nats_password_file", "A file with the password, in place of the URL's"),
    optional("nats_credentials_file", "A NATS .creds file"),
    optional("nats_ca_file", "The authorities to trust for NATS; makes TLS required"),
    optional("nats_cert_file", "A client certificate for NATS"),
    optional("nats_key_file", "The key of that certificate"),
    optional("instance", "This process's name, which no other may share"),
    plain("log", "info", "A level, or a filter such as info,berth_allocator=debug"),
    plain("log_format", "text", "text or json"),
    optional("monitor_listen", "The address of /metrics, /healthz and /readyz"),
    plain("listen", "127.0.0.1:7420", "The gateway's address"),
    optional("tls_cert_file", "The gateway's certificate chain, as PEM"),
    optional("tls_key_file", "The key of that certificate"),
    optional("tls_listen", "Serve HTTPS here, and leave `listen` as plain HTTP"),
    optional(
        "gateway_dir",
        "Where the gateway keeps its own authority, its keys for Secrets, and which tokens are revoked",
    ),
    optional(
        "peer_listen",
        "Where a gateway takes other gateways' streams; a free port on its way to NATS if unset",
    ),
    secret("secrets_key", "The key that Secrets and submitters' variables are encrypted with"),
    optional("secrets_key_file", "A file with that key"),
    plain("allow_plain_http", "false", "Whether tokens may cross a network without TLS"),
    secret("admin_token", "The token named admin"),
    optional("admin_token_file", "A file with that token"),
    secret("agents_token", "The token named all-agents, which may speak for any node"),
    optional(
        "agents_service_account",
        "NAMESPACE/NAME of the Kubernetes account whose pods may each speak for their own node",
    ),
    optional("local_node", "A node whose token is not made by `berth join`, as that of `berth up`"),
    secret("local_node_token", "That token, named local-node"),
    optional(
        "admin_groups",
        "Groups, with commas, whose members are administrators; sso:NAME for a provider's",
    ),
    optional("user_groups", "Groups whose members are users, each in a namespace of their own"),
    optional("viewer_groups", "Groups whose members are viewers"),
    plain(
        "login_socket",
        DEFAULT_LOGIN_SOCKET,
        "Where the members of those Unix groups are known by their uid",
    ),
    plain("login_lasts", "24h", "How long a person stays signed in"),
    optional("oidc_issuer", "The URL of an OpenID Connect provider, for single sign-on"),
    optional("oidc_client_id", "Berth's client there"),
    optional("oidc_client_secret_file", "A file with that client's secret, if it has one"),
    optional("oidc_ca_file", "The authorities to trust for the provider, in place of the system's"),
    plain("oidc_scopes", "profile", "The scopes to ask for beside openid, with commas"),
    plain("oidc_name_claim", "preferred_username", "The claim with a person's name"),
    plain("oidc_groups_claim", "groups", "The claim with their groups"),
    optional("oidc_account_claim", "The claim with the Unix account that their work runs as"),
    optional(
        "trace_url",
        "Where the dashboard links to for a trace, before its id, such as http://jaeger:16686/trace/",
    ),
    plain("calls_per_second", "100", "How often one token may call a gateway"),
    plain(
        "enforce_rules",
        "true",
        "Only administrators may set the protection label or write rules",
    ),
    plain("policy", "room", "How allocators pack: room, best-fit, spread or fgd"),
    plain("batch_size", "1024", "The most pods in one commit, unless a gang is larger"),
    plain(
        "hold_percent",
        "2",
        "How much of the cluster may be held for groups that have waited long",
    ),
    plain(
        "moves_per_hour",
        "120",
        "How many pods an allocator may move in an hour; 0 turns moves off",
    ),
    optional(
        "usage_half_life",
        "Top-level queues take turns by what they have borrowed, halved every such period",
    ),
    secret("notice_webhook", "The URL that is told when work starts, ends, is evicted or idles"),
    optional("notice_webhook_file", "A file with that URL"),
    optional(
        "resource_plugin_dir",
        "The folder whose executables allocators load as resource plugins",
    ),
    plain(
        "resource_plugin_timeout",
        "30s",
        "How long a resource plugin may run before it is killed",
    ),
    plain("usage_history", "100d", "How long GPU use is kept, for `berth usage` and budgets"),
    plain("history", "7d", "How long finished pods and their allocations are kept"),
    plain("change_history", "90d", "How long the record of who changed what is kept"),
    plain("node_silent_after", "45s", "A node not heard from for this long takes no new pods"),
    plain("node_lost_after", "5m", "A node not heard from for this long has its pods requeued"),
    plain("output_kept_mib", "64", "How much of the end of each pod's output is kept"),
    plain("output_total_mib", "4096", "How much output is kept durably, of all pods together"),
    plain("output_kib_per_second", "1024", "How fast one gateway stores output durably"),
    plain(
        "output_overflow_mib",
        "128",
        "How much is kept of the output that comes faster than that",
    ),
    optional(
        "kubeconfig",
        "How kube-bridge or the operator reaches Kubernetes; without it, KUBECONFIG or its pod's own account",
    ),
    plain(
        "bind_deadline",
        "1m",
        "How long Kubernetes may refuse to bind a pod before it and its gang requeue",
    ),
    plain(
        "admission_deadline",
        "5m",
        "How long room stays booked for the pods of a workload that has been resumed",
    ),
    optional("workload_kinds_file", "A YAML list of further kinds of workload"),
    plain(
        "provisioning_class",
        "best-effort-atomic-scale-up.autoscaling.x-k8s.io",
        "The class of the ProvisioningRequests for suspended workloads, or none",
    ),
    plain(
        "resume_for_autoscaler",
        "false",
        "Resume a workload that lacks only nodes, for an autoscaler that needs pending pods",
    ),
    plain(
        "status_writes_per_second",
        "100",
        "How many conditions, statuses and Events kube-bridge may write",
    ),
    optional(
        "route_namespaces",
        "Namespaces, with commas, whose pods for the default scheduler are Berth's",
    ),
    optional("route_schedulers", "Other schedulers' names, with commas, whose pods are Berth's"),
    optional("webhook_listen", "Where pod-assignment serves the admission webhook"),
    optional(
        "webhook_cert_dir",
        "The folder with its tls.crt and tls.key, which may change while it runs",
    ),
    plain(
        "operator_image",
        "berth",
        "The image of a GPUManager that names none; with no tag, this version's",
    ),
    plain(
        "operator_namespace",
        "berth-system",
        "Where the operator installs Berth, and finds kubeconfig Secrets",
    ),
    plain(
        "operator_step_timeout",
        "10m",
        "How long a step of an upgrade may take before the status calls it stalled",
    ),
    plain(
        "operator_gone_after",
        "30s",
        "How long an unreachable cluster holds up the deletion of its GPUManager",
    ),
    optional("server", "For an agent, the gateway, as http://HOST:PORT or https://HOST:PORT"),
    secret("token", "Its token: its node's, or an administrator's"),
    optional("token_file", "A file with that token"),
    optional("ca", "The one authority to trust for the gateway, as `berth join` prints it"),
    optional("ca_file", "The authorities to trust for the gateway, in place of the system's"),
    optional("node_name", "The agent's node; without it, the host's name"),
    optional(
        "node_address",
        "Where a gang's other members reach it; without it, its address toward the gateway, or else that of its default route",
    ),
    optional("node_cpu", "How many CPUs it offers; without it, all"),
    optional(
        "node_memory",
        "How much memory it offers, such as 200Gi; without it, all but a reserve",
    ),
    plain("node_pods", "250", "The most pods that it runs at once"),
    optional("state_dir", "Where it keeps its checkpoints"),
    plain("device_plugins", "true", "Whether device plugins may register"),
    optional("plugin_dir", "Where they find kubelet.sock"),
    optional("plugin_registry_dir", "Where they put sockets to be found by"),
    optional("pod_resources_dir", "Where the pod-resources API is served"),
    plain("plugin_timeout", "10s", "How long a device plugin has to answer"),
    optional("fake_gpus", "Pretend cards in place of real ones, such as 8xA100 or 2xL4:24576"),
    plain("nvml_library", "libnvidia-ml.so.1", "NVIDIA's management library, if it is installed"),
    plain(
        "host_root",
        "/",
        "Where the machine's /dev, /sys and driver are, for an agent in a pod of Kubernetes",
    ),
    optional(
        "gpu_injection",
        "How cards get into containers: cdi, toolkit or mounts; without it, by what is installed",
    ),
    plain(
        "gpu_fault_hold",
        "5m",
        "How long a card stays out of service after an Xid error of no known class",
    ),
    optional(
        "xid_actions",
        "Overrides of NVIDIA's classes of Xid errors, such as 109=reset,119=hold",
    ),
    plain("gpu_cap", "true", "Refuse a container more GPU memory than its share"),
    optional(
        "gpu_cap_dir",
        "Where the cap's library and files are kept; programs must be able to run from it",
    ),
    plain("gpu_context_memory", "512Mi", "What the cap charges for each CUDA context"),
    plain(
        "gpu_overrun_margin",
        "1Gi",
        "What each process of a capped pod may have beyond its share, in memory that the cap cannot see",
    ),
    plain("stop_overruns", "true", "Stop a pod that uses more GPU memory than its share"),
    optional("pod_user", "The account for administrators' processes, where their token names none"),
    optional(
        "pod_memory",
        "The memory limit of a container that names none; without it, all that the node offers",
    ),
    optional(
        "pod_pids",
        "The most processes and threads in a container; without it, an eighth of the machine's",
    ),
    plain(
        "device_fence",
        "true",
        "Whether a plain process is kept from opening the cards of others",
    ),
    plain("allow_processes", "true", "Whether containers with no image run, as plain processes"),
    plain("allow_containers", "true", "Whether containers with an image run, if Docker is there"),
    plain("allow_host_paths", "false", "Whether containers may mount the node's folders"),
    plain("allow_privileged", "false", "Whether containers may be privileged, or add capabilities"),
    optional(
        "kubelet_dir",
        "The folder of a kubelet, to serve that as its device plugin and run no pods",
    ),
    plain("kubelet_url", "https://127.0.0.1:10250", "Where that kubelet lists its pods"),
    plain(
        "kubelet_token_file",
        "/var/run/secrets/kubernetes.io/serviceaccount/token",
        "A file with a token that may read that list",
    ),
    plain("docker_socket", "/var/run/docker.sock", "Docker's socket"),
    optional(
        "container_network",
        "The Docker network of every container; without it, one that keeps them from the node's loopback",
    ),
];

impl Setting {
    pub fn variable(&self) -> String {
        format!("BERTH_{}", self.key.to_uppercase())
    }

    pub fn flag(&self) -> String {
        self.key.replace('_', "-")
    }
}
