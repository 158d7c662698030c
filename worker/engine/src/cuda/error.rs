//! Sorts the driver's error codes by what the caller can do next.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult as Code;

use crate::DeviceError;

pub(super) trait During<T> {
    /// Names the step that failed, as a phrase that follows "while".
    fn during(self, step: &str) -> Result<T, DeviceError>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, step: &str) -> Result<T, DeviceError> {
        self.map_err(|DriverError(code)| classify(code, step))
    }
}

fn classify(code: Code, step: &str) -> DeviceError {
    let detail = format!("{code:?} while {step}");
    match code {
        Code::CUDA_ERROR_OUT_OF_MEMORY => DeviceError::OutOfMemory {
            device: "the GPU".into(),
            detail,
        },
        Code::CUDA_ERROR_NO_DEVICE | Code::CUDA_ERROR_STUB_LIBRARY => {
            DeviceError::NoDriver(format!("CUDA shows no GPU to this process ({detail})"))
        }
        Code::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            DeviceError::Failed(format!("{detail}; install NVIDIA driver 525 or newer"))
        }
        Code::CUDA_ERROR_ASSERT
        | Code::CUDA_ERROR_ECC_UNCORRECTABLE
        | Code::CUDA_ERROR_HARDWARE_STACK_ERROR
        | Code::CUDA_ERROR_ILLEGAL_ADDRESS
        | Code::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | Code::CUDA_ERROR_INVALID_ADDRESS_SPACE
        | Code::CUDA_ERROR_INVALID_PC
        | Code::CUDA_ERROR_LAUNCH_FAILED
        | Code::CUDA_ERROR_LAUNCH_TIMEOUT
        | Code::CUDA_ERROR_MISALIGNED_ADDRESS => DeviceError::Poisoned(detail),
        _ => DeviceError::Failed(detail),
    }
}
