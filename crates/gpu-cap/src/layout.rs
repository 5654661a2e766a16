//! The two files that the library finds in its own folder. Numbers are `u64`s in the machine's
//! byte order. A pod keeps the library that it started with, so a newer agent must keep this layout.

/// A [`CardLimit`] for each card. The agent rewrites it in place when a share is resized.
pub const LIMITS_FILE: &str = "limits";
/// A header of one row, whose first number is how many slots have ever been taken, and then a row
/// for each card. A row has the bytes of each slot, and each process has one slot.
pub const USAGE_FILE: &str = "usage";

pub const SLOTS: usize = 1024;
pub const ROW_BYTES: usize = SLOTS * size_of::<u64>();

/// For a card that is known by its ordinal, which is its position in the limits file.
pub const NO_UUID: [u8; 16] = [0; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct CardLimit {
    pub uuid: [u8; 16],
    pub cap_bytes: u64,
    /// The charge for each CUDA context, whose true size the driver does not report.
    pub context_bytes: u64,
    /// The driver rounds an allocation of over half this size up to a multiple of it. 0 if it does not.
    pub page_bytes: u64,
}

impl CardLimit {
    pub fn to_bytes(self) -> impl Iterator<Item = u8> {
        let numbers = [self.cap_bytes, self.context_bytes, self.page_bytes]
            .into_iter()
            .flat_map(u64::to_ne_bytes);
        self.uuid.into_iter().chain(numbers)
    }
}

/// Reads an id such as `GPU-5fd4f087-86f3-7a43-b711-4771313afc50`.
pub fn parse_uuid(id: &str) -> Option<[u8; 16]> {
    let digits = id.strip_prefix("GPU-")?.replace('-', "");
    let number = u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32)?;
    Some(number.to_be_bytes())
}
