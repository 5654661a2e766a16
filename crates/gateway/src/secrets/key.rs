//! One key, and the form of what it encrypts: AES-256-GCM's ciphertext and tag, the nonce, the key's id.
//!
//! The nonce is a keyed digest of the value and its context. Equal values are then sealed alike, which
//! tells an unchanged Secret from a changed one, and no two values share a nonce.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use uuid::Uuid;

pub type KeyId = [u8; 8];

#[derive(Clone, Copy)]
pub struct Key(pub [u8; 32]);

pub struct Sealed {
    pub bytes: Vec<u8>,
    /// Stands for the value and its context, and reveals neither.
    pub digest: Uuid,
}

fn hmac_of(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    context.sign().as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

impl Key {
    /// `secret` must be random, since it is not stretched.
    pub fn derived_from(secret: &[u8]) -> Self {
        Self(hmac_of(secret, &[b"berth secrets key"]))
    }

    pub fn id(&self) -> KeyId {
        *hmac_of(&self.0, &[b"id"]).first_chunk().expect("an id is shorter than a digest")
    }

    /// The id of the key that `sealed` needs.
    pub fn id_in(sealed: &[u8]) -> Option<KeyId> {
        sealed.last_chunk().copied()
    }

    fn cipher(&self) -> LessSafeKey {
        let key = UnboundKey::new(&AES_256_GCM, &hmac_of(&self.0, &[b"cipher"]));
        LessSafeKey::new(key.expect("AES-256 takes 32 bytes"))
    }

    pub fn seal(&self, context: &str, mut bytes: Vec<u8>) -> Sealed {
        let digest = hmac_of(&self.0, &[b"value", context.as_bytes(), &bytes]);
        let nonce: [u8; NONCE_LEN] =
            *digest.first_chunk().expect("a nonce is shorter than a digest");
        let sealed = self.cipher().seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(context),
            &mut bytes,
        );
        sealed.expect("no value nears the cipher's limit");
        bytes.extend(nonce);
        bytes.extend(self.id());
        Sealed { bytes, digest: Uuid::from_bytes(*digest.last_chunk().expect("16 of 32 bytes")) }
    }

    /// `None` if `bytes` is damaged, or is of another key or context.
    pub fn open(&self, context: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let (rest, _id): (_, &mut KeyId) = bytes.split_last_chunk_mut()?;
        let (ciphertext, nonce) = rest.split_last_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let length = self.cipher().open_in_place(nonce, Aad::from(context), ciphertext).ok()?.len();
        bytes.truncate(length);
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_whole_with_its_key_and_in_its_context() {
        let (key, other) = (Key([1; 32]), Key([2; 32]));
        let sealed = key.seal("here", b"value".to_vec()).bytes;
        assert_eq!(key.open("here", sealed.clone()).unwrap(), b"value");
        assert_eq!(Key::id_in(&sealed), Some(key.id()));
        assert!(
            key.open("there", sealed.clone()).is_none()
                && other.open("here", sealed.clone()).is_none()
        );
        for length in 0..sealed.len() {
            assert!(key.open("here", sealed[..length].to_vec()).is_none());
        }
        let nonce = |sealed: &[u8]| sealed[sealed.len() - 20..].to_vec();
        assert_ne!(nonce(&sealed), nonce(&key.seal("here", b"valuf".to_vec()).bytes));
    }
}
