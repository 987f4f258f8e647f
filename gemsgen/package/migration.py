"""The functions that a formula could call in the first release. This list never changes.

In a spec from then, `x.name(...)` with any other name meant the user's own op, and it has to go on doing so.
"""

_NAMES = """
__and__ __lshift__ __or__ __rshift__ __xor__ _conj_physical _store abs absolute acos acosh add add_scaled
addcdiv addcmul airy_ai angle any arccos arccosh arcsin arcsinh arctan arctan2 arctanh as_tensor asin asinh
atan atan2 atanh bernoulli bernoulli_ bessel_j0 bessel_j1 bessel_y0 bessel_y1 bfloat16 binary_cross_entropy
binary_cross_entropy_with_logits binary_exponent bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor bool broadcast_to byte cat ceil celu char chebyshev_polynomial_t
chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w chunk clamp clamp_max clamp_min clip
clone concat concatenate conj conj_physical contiguous copy_ copysign cos cosh deg2rad detach diagonal
digamma dim div divide double dropout elu empty_like entr eq equal erf erfc erfcx erfinv exp exp2 expand
expand_as expit expm1 fill_ finfo fits fix flatten float float_power floor floor_divide fmax fmin fmod frac
frexp full_like gammainc gammaincc gammaln gcd ge gelu gelu_backward glu greater greater_equal gt half
hardshrink hardsigmoid hardswish hardtanh heaviside hermite_polynomial_h hermite_polynomial_he huber_loss
hypot i0 i0e i1 i1e igamma igammac iinfo int is_complex is_floating_point is_tensor isclose isfinite isinf
isnan isneginf isposinf kl_div l1_loss laguerre_polynomial_l lcm ldexp le leaky_relu legendre_polynomial_p
len lerp less less_equal lgamma log log10 log1p log2 log_ndtr log_sigmoid logaddexp logaddexp2 logical_and
logical_not logical_or logical_xor logit logit_backward logsigmoid long lt masked_fill max maximum mean min
minimum mish modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 moveaxis movedim
mse_loss mul multigammaln multiply mvdigamma mvlgamma nan_to_num narrow native_dropout_backward ndtr ndtri
ne neg negative nextafter noise_like not_equal numel one_plus_tanh ones_like permute polygamma positive pow
pow_scalar pow_tensor_scalar pow_tensor_tensor prelu psi rad2deg rand_like randn_like reciprocal reduce_loss
relu relu6 remainder repeat repeat_interleave reshape reshape_as result_type round rrelu rsqrt rsub
scaled_modified_bessel_k0 scaled_modified_bessel_k1 select selu sgn shifted_chebyshev_polynomial_t
shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w short sigmoid
sigmoid_backward sign signbit silu silu_backward sin sinc sinh size smooth_l1_loss softplus softshrink
softsign special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h
special_hermite_polynomial_he special_i0 special_i0e special_i1 special_i1e special_laguerre_polynomial_l
special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
special_modified_bessel_k0 special_modified_bessel_k1 special_ndtr special_ndtri
special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py special_zeta
spherical_bessel_j0 split sqrt square squeeze stack sub subtract sum swapaxes swapdims t tan tanh
tanh_backward tanhshrink tensor threshold threshold_backward to torch_is_from trace transpose trigamma
true_divide trunc trunc_divide type type_as unbind unflatten unsqueeze view view_as where whole_pow xlog1py
xlogy zero_ zeros_like zeta
"""
FUNCTIONS = frozenset(_NAMES.split())
